// Stands in until small/ holds the kernels.
#include "nearlight/error.hpp"
#include "ops/linalg/small/small.hpp"

namespace nearlight::linalg::small {
namespace {
[[noreturn]] void refuse() { throw DeviceUnavailable("this build has no GPU kernels for small matrices"); }
}  // namespace

Schedule<Product> schedule(std::span<const Product>, const DeviceProperties&) { refuse(); }
Schedule<Factorization> schedule(Job, std::span<const Factorization>, const DeviceProperties&) { refuse(); }
std::size_t workspace_bytes(Job, const EqualFactorizations&, const DeviceProperties&) { refuse(); }
void multiply(const EqualProducts&, const ProductOperands&, StreamView) { refuse(); }
void multiply(std::span<const Group>, const Product*, const ProductOperands&, StreamView) { refuse(); }
void factorize(Job, const EqualFactorizations&, const FactorizationOperands&, const DeviceProperties&,
               const Context&) {
  refuse();
}
void factorize(Job, std::span<const Group>, const Factorization*, const FactorizationOperands&,
               const DeviceProperties&, const Context&) {
  refuse();
}

}  // namespace nearlight::linalg::small
