// A block holds a tile in its registers.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kSide = 128;
constexpr int kThreads = 512;
constexpr int kRowsAtOnce = kThreads * 8 / kSide;
constexpr int kTurns = kSide / kRowsAtOnce;

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 2>(0);
  const auto codes = call.output<Byte, 2>(0);
  const auto scales = call.output<float, 2>(1);
  const int rows = extent(x, 0);
  const int columns = extent(x, 1);
  const int across = extent(scales, 1);
  for_blocks<kThreads>(call, scales.size(), [=] __device__(int tile, int thread) {
    const auto row = [&](int turn) {
      return (tile / across * kSide) + (turn * kRowsAtOnce) + (thread * 8 / kSide);
    };
    const auto place = [&](int turn) {
      return Place<8>{(tile % across * kSide) + (thread * 8 % kSide), 0, row(turn) < rows ? columns : 0};
    };
    const auto held = pack_of<kTurns>([&](int turn) { return place(turn).fetch(&x(row(turn), 0)); });
    const float mine = max_of(map([](auto one) { return magnitude_of(widened(one)); }, held));
    const E4m3Scale scale(Team(kThreads).total(Largest{mine}).value);
    if (thread == 0) scales[tile] = scale.value();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      place(turn).store(&codes(row(turn), 0), scale.codes(widened(held[turn])));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
