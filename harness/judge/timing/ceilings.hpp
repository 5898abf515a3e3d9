#pragma once

#include "judge/timing/timer.hpp"
#include "task/flops_dtype.hpp"

namespace nearlight::harness {

/// The best that the device was seen to do.
struct Ceilings {
  double bytes_per_second = 0;  ///< read plus written, by a large copy
  double flops_per_second = 0;  ///< by a large product in cuBLAS or BLAS
  FlopsDtype flops_dtype = FlopsDtype::bfloat16;
};

/// What the device multiplies in where a task asks for `wanted`.
FlopsDtype flops_dtype_on(Device device, FlopsDtype wanted);

double measure_copy_rate(Device device, StreamView stream, Timer& timer);

/// `dtype` is one that `flops_dtype_on` gave. On a GPU this loads cuBLAS.
double measure_product_rate(Device device, StreamView stream, Timer& timer, FlopsDtype dtype);

}  // namespace nearlight::harness
