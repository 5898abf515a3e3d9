// The CPU back end: BLAS and LAPACK, one matrix a thread.
#pragma once

#include "ops/linalg/batch.hpp"

namespace nearlight::linalg::cpu {

void multiply(const Products& products, const ProductOperands& operands);
void factorize(Job job, const Factorizations& matrices, const FactorizationOperands& operands);

}  // namespace nearlight::linalg::cpu
