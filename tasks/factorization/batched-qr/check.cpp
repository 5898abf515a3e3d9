#include "factorization/ratios.hpp"

namespace nearlight::blocks {

void check(kit::Call& call) {
  const Batch batch = Batch::of(call.input_tensor(0));
  const double* a = input(call, 0);
  const double* q = input(call, 1);
  const double* r = input(call, 2);
  bool* broken = call.scratch<bool>(batch.count * batch.largest).data;
  kit::for_each(
      call, kit::Shape{batch.count, batch.largest}, NEARLIGHT_LAMBDA(Index index, Index column) {
        const Block block = batch[index];
        if (column >= block.size) return;
        const Number diagonal = block.get(r, column, column);
        bool kept = diagonal.real >= 0 && diagonal.imag == 0;
        for (Index row = column + 1; row < block.size; ++row) {
          const Number below = block.get(r, row, column);
          kept = kept && below.real == 0 && below.imag == 0;
        }
        broken[block.first_value + column] = !kept;
      });
  const double* projected = one_norms(call, batch, {r, {q, true}, {a}});
  const double* rebuilt = one_norms(call, batch, {a, {q}, {r}});
  const double* skew = one_norms(call, batch, {nullptr, {q, true}, {q}});
  report(call, batch, {{projected, rebuilt}, {skew, skew}, broken}, kUlp / 2);
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::check)
