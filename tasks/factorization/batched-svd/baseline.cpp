#include "matmul/vendor_blocks.hpp"

#ifndef __CUDACC__
#include <vector>

#include "ops/cpu/lapack.hpp"
#endif

namespace nearlight::blocks {

#ifdef __CUDACC__

constexpr bool kGivesAdjoint = false;

void vendor_svd(kit::Call& call, const Batch& batch, double* u, double* s, double* v) {
  double* copy = call.scratch<double>(batch.doubles()).data;
  auto& solver = handle_for<cuda::Cusolver>(call);
  solver.set_stream({call.context().stream});
  const auto problem = [&](const Block& block) -> cuda::Cusolver::Svd {
    const int size = static_cast<int>(block.size);
    const Index start = block.place(0, 0);
    return {dtype_of(batch), size, size, true, copy + start, u + start, s + block.first_value, v + start};
  };
  const bool batched = batch.is_equal() && batch.largest <= cuda::Cusolver::kLargestBatchedJacobi;
  const int count = static_cast<int>(batch.count);
  const cuda::Cusolver::Work work = solver_work(call, batch, [&](const Block& block) {
    return batched ? solver.batched_jacobi_length(problem(block), count)
                   : solver.jacobi_length(problem(block));
  });
  if (call.only_sizes()) return;
  copy_blocks(call, batch, copy, input(call, 0));
  if (batched) return solver.batched_jacobi(problem(batch[0]), count, work);
  batch.for_each_block([&](const Block& block) { solver.jacobi(problem(block), work); });
}

#else

constexpr bool kGivesAdjoint = true;

void vendor_svd(kit::Call& call, const Batch& batch, double* u, double* s, double* vh) {
  if (call.only_sizes()) return;
  with_number_type(batch, [&]<typename T>(T) {
    lapack::Routines<T> lapack;
    std::vector<T> memory;
    batch.for_each_block([&](const Block& block) {
      const int size = static_cast<int>(block.size);
      const auto in = [&](double* buffer) { return reinterpret_cast<T*>(buffer) + block.offset; };
      const std::size_t room = lapack::padded_elements(size, size);
      memory.resize(3 * room);
      std::copy_n(in(input(call, 0)), size * size, memory.data());
      if (!lapack.svd(lapack::SvdDriver::divide_and_conquer, size, size, memory.data(), s + block.first_value,
                      &memory[room], &memory[2 * room])) {
        throw kit::Failure("gesdd did not converge");
      }
      std::copy_n(&memory[room], size * size, in(u));
      std::copy_n(&memory[2 * room], size * size, in(vh));
    });
  });
}

#endif

void factorize(kit::Call& call) {
  const Batch batch = Batch::of(call.input_tensor(0));
  double* u = output(call, 0);
  double* vh = output(call, 2);
  double* left = call.scratch<double>(batch.doubles()).data;
  double* right = call.scratch<double>(batch.doubles()).data;
  Index* peaks = call.scratch<Index>(batch.count * batch.largest).data;
  vendor_svd(call, batch, left, output(call, 1), right);

  kit::for_each(
      call, kit::Shape{batch.count, batch.largest}, NEARLIGHT_LAMBDA(Index index, Index column) {
        const Block block = batch[index];
        if (column >= block.size) return;
        Index peak = 0;
        double largest = 0;
        for (Index row = 0; row < block.size; ++row) {
          const Number entry = block.get(left, row, column);
          const double square = (entry * entry.conjugate()).real;
          if (square > largest) peak = row;
          largest = fmax(largest, square);
        }
        peaks[block.first_value + column] = peak;
      });
  kit::for_each(
      call, batch.entries(), NEARLIGHT_LAMBDA(Index index, Index column, Index row) {
        const Block block = batch[index];
        if (!block.has(row, column)) return;
        const Index peak_row = peaks[block.first_value + column];
        const Number peak = block.get(left, peak_row, column);
        const Number phase = peak * (1 / peak.magnitude());
        block.set(
            u, row, column,
            row == peak_row ? Number{peak.magnitude()} : block.get(left, row, column) * phase.conjugate());
        const Number entry =
            kGivesAdjoint ? block.get(right, column, row) : block.get(right, row, column).conjugate();
        block.set(vh, column, row, entry * phase);
      });
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::factorize)
