// A few lanes hold a head, each the same channels of both its halves.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/rotary.cuh"
#include "kit/gpu/team.cuh"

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
  const int team = power_of_two_from(nearlight::ceil_div(half, 8));
  require(team <= kLanes, "this solution takes heads of at most 512 channels");
  for_packs<1>(call, {q.shape[0], queries + keys, team}, [=] __device__(Spot<1> own) {
    const int token = own.outer;
    const bool is_query = own.middle < queries;
    const Index head = is_query ? (token * queries) + own.middle : (token * keys) + own.middle - queries;
    const Place<8> at{own.column * 8, 0, half};
    const int position = positions[token];
    const auto x = load_twins(at, (is_query ? q.data : k.data) + (head * 2 * half), half);
    const float squares = Lanes(team).total(sum_of((x.first * x.first) + (x.second * x.second)));
    const float scale = rsqrtf((squares * share) + eps);
    const auto weight = load_twins(at, is_query ? q_weight : k_weight, half);
    store_turned(at, (is_query ? new_q : new_k) + (head * 2 * half), half,
                 {x.first * scale * weight.first, x.second * scale * weight.second},
                 load_twins(at, &table(position, 0), half));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
