#include "factorization/ratios.hpp"

namespace nearlight::blocks {

// Sorted values that rebuild A from orthonormal vectors are its singular values, so none are computed here.
void check(kit::Call& call) {
  const Batch batch = Batch::of(call.input_tensor(0));
  const double* a = input(call, 0);
  const double* u = input(call, 1);
  const double* s = input(call, 2);
  const double* vh = input(call, 3);
  bool* broken = call.scratch<bool>(batch.count * batch.largest).data;
  kit::for_each(
      call, kit::Shape{batch.count, batch.largest}, NEARLIGHT_LAMBDA(Index index, Index column) {
        const Block block = batch[index];
        if (column >= block.size) return;
        double largest = 0;
        double largest_positive = 0;
        for (Index row = 0; row < block.size; ++row) {
          const Number entry = block.get(u, row, column);
          largest = worse(largest, entry.magnitude());
          if (entry.imag == 0) largest_positive = worse(largest_positive, entry.real);
        }
        const Index at = block.first_value + column;
        const bool sorted = s[at] >= (column + 1 < block.size ? s[at + 1] : 0);
        broken[at] = !(sorted && largest_positive >= largest * (1 - (8 * kUlp)));
      });
  const double* rebuilt = one_norms(call, batch, {a, {u}, {vh}, s});
  const double* skew_u = one_norms(call, batch, {nullptr, {u, true}, {u}});
  const double* skew_v = one_norms(call, batch, {nullptr, {vh}, {vh, true}});
  report(call, batch, {{rebuilt, rebuilt}, {skew_u, skew_v}, broken}, kUlp);
}

}  // namespace nearlight::blocks

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::check)
