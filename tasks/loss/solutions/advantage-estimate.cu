// A block walks a row backward, a tile at a time. Its first thread has a tile's last four steps.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

// The advantage before some steps is `sum` + `decay` times the one after them.
struct Steps {
  float decay = 1;
  float sum = 0;
};

// It is not commutative, so it serves prefixes only.
__device__ Steps joined(Steps later, Steps earlier) {
  return {earlier.decay * later.decay, earlier.sum + (earlier.decay * later.sum)};
}

template <int Threads>
void estimate(const Call& call) {
  const auto rewards = call.input<float, 2>(0);
  const auto values = call.input<float, 2>(1);
  const auto ends = call.input<bool, 2>(2);
  const float gamma = float_input(call, 3);
  const float trace = float_input(call, 4);
  const auto advantages = call.output<float, 2>(0);
  const auto returns = call.output<float, 2>(1);
  const int length = extent(rewards, 1);
  for_blocks<Threads>(call, rewards.shape[0], [=] __device__(int row, int thread) {
    Team team(Threads);
    Steps carried;
    for (int end = nearlight::round_up(length, 4); end > 0; end -= 4 * Threads) {
      const Place<4> at{end - (4 * (thread + 1)), 0, length};
      const auto reward = at.fetch(&rewards(row, 0));
      const auto is_last = at.fetch(&ends(row, 0));
      const auto value =
          pack_of<5>([&](int next) { return values(row, clamped(at.column + next, 0, length)); });
      auto steps = at.masked(pack_of<4>([&](int next) {
        const float discount = is_last[next] != 0 ? 0 : gamma;
        return Steps{trace * discount, reward[next] + (discount * value[next + 1]) - value[next]};
      }));
#pragma unroll
      for (int next = 2; next >= 0; --next) steps[next] = joined(steps[next + 1], steps[next]);
      const Prefix<Steps> in_warp = team.lanes.prefix(steps[0]);
      const Prefix<Steps> in_tile = team.over_warps(in_warp.total);
      const Steps after = joined(joined(carried, in_tile.before), in_warp.before);
      const Floats<4> advantage = map([&](Steps own) { return joined(after, own).sum; }, steps);
      at.store(&advantages(row, 0), advantage);
      at.store(&returns(row, 0), pack_of<4>([&](int next) { return advantage[next] + value[next]; }));
      carried = joined(carried, in_tile.total);
    }
  });
}

void solve(Call& call) {
  if (call.input<float, 2>(0).shape[1] <= 256) {
    estimate<kLanes>(call);
  } else {
    estimate<128>(call);
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
