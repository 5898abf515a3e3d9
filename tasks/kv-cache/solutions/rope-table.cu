// A thread works out one frequency for a few tokens. Only the number of turns needs float64.
#include "kit/gpu/map.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kTokens = 8;
constexpr double kTurn = 6.283185307179586;

void solve(Call& call) {
  const auto positions = call.input<int, 1>(0);
  const int pairs = int_input(call, 1);
  const double fall = log(call.scalar<double>(2)) / pairs;
  const auto stretch = call.scalar<double>(3);
  const double first = log(int_input(call, 4) / (kTurn * 32)) / fall;
  const double per_pair = fall / log(32.0);
  const double loss = 1 - (1 / stretch);
  const auto gain = static_cast<float>(1 + (log(stretch) / 10));
  const auto table = call.output<float, 3>(0);
  const int tokens = extent(table, 0);
  for_packs<1>(call, {1, nearlight::ceil_div(tokens, kTokens), pairs}, [=] __device__(Spot<1> at) {
    const int start = at.middle * kTokens;
    const auto held = pack_of<kTokens>([&](int next) { return positions[min(start + next, tokens - 1)]; });
    const double blend = clamped((at.column - first) * per_pair, 0.0, 1.0);
    const double frequency = exp(-fall * at.column) * (1 - (blend * loss)) * (1 / kTurn);
#pragma unroll
    for (int next = 0; next < kTokens; ++next) {
      if (start + next >= tokens) break;
      const double turns = held[next] * frequency;
      const float angle = static_cast<float>(turns - ((turns + 0x1.8p52) - 0x1.8p52)) * (2 * kPi);
      table(start + next, 0, at.column) = gain * __cosf(angle);
      table(start + next, 1, at.column) = gain * __sinf(angle);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
