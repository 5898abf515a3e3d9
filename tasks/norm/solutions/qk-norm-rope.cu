// A row is one half of a head, with its twin.
#include "kit/gpu/map.cuh"
#include "kit/gpu/rotary.cuh"
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto q = call.input<Bfloat16, 3>(0);
  const auto k = call.input<Bfloat16, 3>(1);
  const Bfloat16* const q_weight = call.input<Bfloat16, 1>(2).data;
  const Bfloat16* const k_weight = call.input<Bfloat16, 1>(3).data;
  const auto table = call.input<float, 2>(4);
  const auto positions = call.input<int, 1>(5);
  const float eps = float_input(call, 6);
  Bfloat16* const new_q = call.output<Bfloat16, 3>(0).data;
  Bfloat16* const new_k = call.output<Bfloat16, 3>(1).data;
  const int queries = extent(q, 1);
  const int keys = extent(k, 1);
  const int half = extent(q, 2) / 2;
  const float share = 0.5F / static_cast<float>(half);
  const Divisor heads(queries + keys);
  for_rows<8>(call, q.shape[0] * (queries + keys), half, 4, [=] __device__(Row<8> & row) {
    const int token = heads.quotient(row.index);
    const int head = heads.remainder(row.index);
    const bool is_query = head < queries;
    const Index start =
        Index{is_query ? (token * queries) + head : (token * keys) + head - queries} * 2 * half;
    const Bfloat16* const from = (is_query ? q.data : k.data) + start;
    const float* const angles = &table(positions[token], 0);
    const auto first = row.keep(from);
    const auto second = row.keep(from + half);
    const float squares = row.reduce([&](auto at) {
      const Pack<Floats<8>, 2> both{{first(at), second(at)}};
      return sum_of(sum_of(both * both));
    });
    const float scale = rsqrtf((squares * share) + eps);
    row.each([&](auto at) {
      const auto turn = load_twins(at, angles, half);
      const auto weight = load_twins(at, is_query ? q_weight : k_weight, half);
      store_turned(at, (is_query ? new_q : new_k) + start, half,
                   {first(at) * scale * weight.first, second(at) * scale * weight.second}, turn);
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
