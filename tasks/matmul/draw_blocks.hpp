// The inputs of the tasks on blocks.
#pragma once

#include "kit/loops.hpp"
#include "kit/random.hpp"
#include "matmul/blocks.hpp"

namespace nearlight::blocks {

inline void draw_gaussian(const kit::Call& call, double* buffer, Index count, kit::Random random) {
  const kit::Random digits = random.split();
  kit::for_each(
      call, kit::Shape{count}, NEARLIGHT_LAMBDA(Index at) {
        // A float32 number would make products in float32 look better than they are.
        buffer[at] = random.normal(at) * (1 + (static_cast<double>(digits.bits(at)) * 0x1p-87));
      });
}

/// G₁ diag(1, …, 1e-12) G₂, whose grading shows in no row or column.
inline void draw_graded(kit::Call& call, double* buffer, const Batch& batch, kit::Random random) {
  double* left = call.scratch<double>(batch.doubles()).data;
  double* right = call.scratch<double>(batch.doubles()).data;
  draw_gaussian(call, left, batch.doubles(), random.split());
  draw_gaussian(call, right, batch.doubles(), random.split());
  kit::for_each(
      call, batch.entries(), NEARLIGHT_LAMBDA(Index index, Index column, Index row) {
        const Block block = batch[index];
        if (!block.has(row, column)) return;
        const double fall = pow(1e-12, 1 / fmax(static_cast<double>(block.size - 1), 1.0));
        Number sum;
        for (Index step = block.size - 1; step >= 0; --step) {
          sum = (sum * fall) + (block.get(left, row, step) * block.get(right, step, column));
        }
        block.set(buffer, row, column, sum);
      });
}

inline void draw_blocks(kit::Call& call) {
  const Batch batch = Batch::of(call.output_tensor(0));
  kit::Random random(call.context().seed);
  for (int number = kFirstTensor; number < call.output_count(); ++number) {
    double* buffer = call.output<double, 2>(number).data;
    if (batch.graded) {
      draw_graded(call, buffer, batch, random.split());
    } else {
      draw_gaussian(call, buffer, batch.doubles(), random.split());
    }
  }
}

}  // namespace nearlight::blocks
