#include "kit/loops.hpp"
#include "matmul/blocks.hpp"

namespace nearlight::blocks {

void multiply(kit::Call& call) {
  const Batch batch = Batch::of(call.input_tensor(0));
  const double* a = input(call, 0);
  const double* b = input(call, 1);
  double* c = output(call, 0);
  kit::for_each(
      call, batch.entries(), NEARLIGHT_LAMBDA(Index index, Index column, Index row) {
        const Block block = batch[index];
        if (!block.has(row, column)) return;
        Number sum;
        for (Index step = 0; step < block.size; ++step)
          sum = sum + (block.get(a, row, step) * block.get(b, step, column));
        block.set(c, row, column, sum);
      });
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::multiply)
