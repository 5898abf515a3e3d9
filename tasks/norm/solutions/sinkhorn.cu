// A thread keeps a matrix as it starts, and only iterates the factors of its rows and columns. A smaller
// matrix is padded with an identity, which the rounds leave apart.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"

using namespace nearlight::kit;

namespace {

template <int Side>
struct Balance {
  Array<float, 3> logits;
  Array<float, 3> mixing;
  int rounds;
  float eps;

  __device__ void operator()(int matrix) const {
    const auto size = static_cast<int>(logits.shape[1]);
    const auto place = [&](int row) { return Place<Side>{0, 0, row < size ? size : 0}; };
    const auto divided = [&](Floats<Side> factors, Floats<Side> sums) {
      return factors * map([](float sum) { return ptx::reciprocal(sum); }, (factors * sums) + eps);
    };
    const auto given =
        pack_of<Side>([&](int row) { return place(row).fetch(&logits(matrix, row, 0), kLowest); });
    const auto start = pack_of<Side>([&](int row) {
      if (row >= size) return pack_of<Side>([&](int column) { return column == row ? 1.0F : 0.0F; });
      const Floats<Side> weights = quick_exp(widened(given[row]) - max_of(given[row]));
      return place(row).masked((weights * ptx::reciprocal(sum_of(weights))) + eps);
    });
    auto of_rows = pack_of<Side>([](int) { return 1.0F; });
    Floats<Side> of_columns = divided(of_rows, sum_of(start));
    for (int round = 1; round < rounds; ++round) {
      of_rows = divided(of_rows, map([&](Floats<Side> row) { return sum_of(row * of_columns); }, start));
      of_columns =
          divided(of_columns, sum_of(pack_of<Side>([&](int row) { return start[row] * of_rows[row]; })));
    }
#pragma unroll
    for (int row = 0; row < Side; ++row)
      place(row).store(&mixing(matrix, row, 0), start[row] * of_rows[row] * of_columns);
  }
};

void solve(Call& call) {
  const auto logits = call.input<float, 3>(0);
  const auto mixing = call.output<float, 3>(0);
  require(logits.shape[1] <= 8, "this solution takes matrices of at most 8 rows");
  if (logits.shape[1] <= 4) {
    for_items(call, logits.shape[0], Balance<4>{logits, mixing, int_input(call, 1), float_input(call, 2)});
  } else {
    for_items(call, logits.shape[0], Balance<8>{logits, mixing, int_input(call, 1), float_input(call, 2)});
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
