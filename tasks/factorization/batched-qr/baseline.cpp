#include "matmul/vendor_blocks.hpp"

#ifndef __CUDACC__
#include <vector>

#include "ops/cpu/lapack.hpp"
#endif

namespace nearlight::blocks {

#ifdef __CUDACC__

/// cuBLAS reflects an equal batch at once. Nothing forms Q for more than one matrix.
class Reflectors {
 public:
  Reflectors(kit::Call& call, const Batch& batch, double* q)
      : call_(call),
        batch_(batch),
        q_(q),
        tau_(call.scratch<double>(batch.count * batch.largest * batch.parts).data),
        pointers_(call.scratch<void*>(2 * batch.count).data),
        solver_(handle_for<cuda::Cusolver>(call)) {
    solver_.set_stream({call.context().stream});
    work_ = solver_work(call, batch, [&](const Block& block) { return solver_.qr_length(problem(block)); });
  }

  void make() {
    if (!batch_.is_equal())
      return batch_.for_each_block([&](const Block& block) { solver_.geqrf(problem(block), work_); });
    point_to_blocks(call_, batch_, pointers_, q_, tau_);
    const int size = static_cast<int>(batch_.largest);
    handle_for<cuda::Cublas>(call_).batched_geqrf(dtype_of(batch_), size, size, pointers_,
                                                  pointers_ + batch_.count, static_cast<int>(batch_.count),
                                                  {call_.context().stream});
  }

  void form_q() {
    batch_.for_each_block([&](const Block& block) { solver_.form_q(problem(block), work_); });
  }

  static void point_to_blocks(const kit::Call& call, const Batch& batch, void** pointers, double* q,
                              double* tau) {
    kit::for_each(
        call, kit::Shape{batch.count}, NEARLIGHT_LAMBDA(Index index) {
          pointers[index] = q + batch[index].place(0, 0);
          pointers[batch.count + index] = tau + (batch[index].first_value * batch.parts);
        });
  }

 private:
  [[nodiscard]] cuda::Cusolver::Qr problem(const Block& block) const {
    const int size = static_cast<int>(block.size);
    return {dtype_of(batch_), size, size, q_ + block.place(0, 0), tau_ + (block.first_value * block.parts)};
  }

  const kit::Call& call_;
  Batch batch_;
  double* q_;
  double* tau_;
  void** pointers_;
  cuda::Cusolver& solver_;
  cuda::Cusolver::Work work_{};
};

#endif

void factorize(kit::Call& call) {
  const Batch batch = Batch::of(call.input_tensor(0));
  double* q = output(call, 0);
  double* r = output(call, 1);
  double* reflected = call.scratch<double>(batch.doubles()).data;
#ifdef __CUDACC__
  Reflectors reflectors(call, batch, q);
  if (call.only_sizes()) return;
  copy_blocks(call, batch, q, input(call, 0));
  reflectors.make();
  copy_blocks(call, batch, reflected, q);
  reflectors.form_q();
#else
  if (call.only_sizes()) return;
  with_number_type(batch, [&]<typename T>(T) {
    lapack::Routines<T> lapack;
    std::vector<T> copy;
    batch.for_each_block([&](const Block& block) {
      const int size = static_cast<int>(block.size);
      const auto in = [&](double* buffer) { return reinterpret_cast<T*>(buffer) + block.offset; };
      copy.resize(lapack::padded_elements(size, size));
      std::copy_n(in(input(call, 0)), size * size, copy.data());
      lapack.geqrf(size, size, copy.data());
      std::copy_n(copy.data(), size * size, in(reflected));
      lapack.form_q(size, size, copy.data());
      std::copy_n(copy.data(), size * size, in(q));
    });
  });
#endif
  // The reflectors leave a real diagonal of either sign.
  kit::for_each(
      call, batch.entries(), NEARLIGHT_LAMBDA(Index index, Index column, Index row) {
        const Block block = batch[index];
        if (!block.has(row, column)) return;
        const double row_sign = copysign(1.0, block.get(reflected, row, row).real);
        const double column_sign = copysign(1.0, block.get(reflected, column, column).real);
        block.set(r, row, column, row <= column ? block.get(reflected, row, column) * row_sign : Number{});
        block.set(q, row, column, block.get(q, row, column) * column_sign);
      });
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::factorize)
