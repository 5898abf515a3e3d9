// Eight lanes hold a row in their registers, four neighbouring columns at a time.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kTeam = 8;
constexpr int kTurns = 4;

void solve(Call& call) {
  const auto weight = call.input<float, 2>(0);
  const auto factor = call.input<float, 2>(1);
  const auto scales = call.input<float, 1>(2);
  const auto codes = call.output<std::int8_t, 2>(0);
  const auto errors = call.output<float, 2>(1);
  const int columns = extent(weight, 1);
  require(columns <= kTeam * kTurns * 4, "this solution takes at most 128 columns");
  for_items(call, weight.shape[0] * kTeam, [=] __device__(int item) {
    const Lanes lanes(kTeam);
    const int row = item / kTeam;
    const auto place = [&](int turn) { return Place<4>{((turn * kTeam) + lanes.lane) * 4, 0, columns}; };
    auto left = pack_of<kTurns>([&](int turn) { return place(turn).load(&weight(row, 0)); });
    const float scale = scales[row];
    const float inverse = 1 / scale;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      Pack<int, 4> own_codes{};
      Floats<4> own_errors{};
#pragma unroll 1
      for (int owner = 0; owner < kTeam; ++owner) {
#pragma unroll
        for (int next = 0; next < 4; ++next) {
          const int column = (((turn * kTeam) + owner) * 4) + next;
          if (column >= columns) break;
          const float* const effects = &factor(column, 0);
          const float value = lanes.from(left[turn][next], owner);
          const float code = clamped(rintf(value * inverse), -8.0F, 7.0F);
          const float error = (value - (code * scale)) * ptx::reciprocal(effects[column]);
          if (lanes.lane == owner) {
            own_codes[next] = static_cast<int>(code);
            own_errors[next] = error;
          }
#pragma unroll
          for (int later = turn; later < kTurns; ++later)
            left[later] = left[later] - (place(later).load(effects) * error);
        }
      }
      place(turn).store(&codes(row, 0), own_codes);
      place(turn).store(&errors(row, 0), own_errors);
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
