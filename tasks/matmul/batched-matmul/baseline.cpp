#include "matmul/vendor_blocks.hpp"

namespace nearlight::blocks {

void multiply(kit::Call& call) {
  if (call.only_sizes()) return;
  const Batch batch = Batch::of(call.input_tensor(0));
  const auto multiply_from = [&](const Block& block, [[maybe_unused]] Index count) {
    const int size = static_cast<int>(block.size);
    const double* a = input(call, 0) + block.place(0, 0);
    const double* b = input(call, 1) + block.place(0, 0);
    double* c = output(call, 0) + block.place(0, 0);
#ifdef __CUDACC__
    const Index step = block.size * block.size;
    handle_for<cuda::Cublas>(call).run({dtype_of(batch),
                                        static_cast<int>(count),
                                        size,
                                        size,
                                        size,
                                        {a, size, step},
                                        {b, size, step},
                                        {c, size, step}},
                                       {call.context().stream});
#else
    const std::complex<double> one = 1;
    const std::complex<double> zero = 0;
    if (batch.parts == 2) {
      cblas_zgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, size, size, size, &one, a, size, b, size, &zero,
                  c, size);
    } else {
      cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, size, size, size, 1, a, size, b, size, 0, c,
                  size);
    }
#endif
  };
#ifdef __CUDACC__
  if (batch.is_equal()) return multiply_from(batch[0], batch.count);
#endif
  batch.for_each_block([&](const Block& block) { multiply_from(block, 1); });
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::multiply)
