// A warp has a block of 256, and a lane four neighbours in each of its halves.
#include "kit/gpu/codes.cuh"
#include "kit/gpu/map.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto gradient = call.input<Bfloat16, 2>(0);
  const auto step = static_cast<double>(int_input(call, 1));
  const float rate = float_input(call, 2);
  const float decay = float_input(call, 3);
  const float eps = float_input(call, 4);
  const auto w = call.output<float, 2>(0);
  const auto m_codes = call.output<Byte, 2>(1);
  const auto m_scales = call.output<float, 1>(2);
  const auto v_codes = call.output<Byte, 2>(3);
  const auto v_scales = call.output<float, 1>(4);
  const auto m_gain = static_cast<float>(1 / (1 - pow(0.9, step)));
  const auto v_gain = static_cast<float>(1 / (1 - pow(0.95, step)));
  for_items(call, w.shape[0] * kLanes, [=] __device__(int item) {
    const Lanes lanes(kLanes);
    const int block = item / kLanes;
    const auto halves =
        pack_of<2>([&](int half) { return (Index{block} * 256) + (half * 128) + (lanes.lane * 4); });
    const auto g = map([&](Index at) { return load<4>(&gradient[at]); }, halves);
    const auto old_w = map([&](Index at) { return load<4>(&w[at]); }, halves);
    const auto old_m =
        map([&](Index at) { return from_e4m3(fetch<4>(&m_codes[at])); }, halves) * m_scales[block];
    const auto old_v =
        map([&](Index at) { return from_e4m3(fetch<4>(&v_codes[at])); }, halves) * v_scales[block];
    const auto m = old_m + ((g - old_m) * 0.1F);
    const auto v = old_v + (((g * g) - old_v) * 0.05F);
    const E4m3Scale m_scale(lanes.largest(fmaxf(magnitude_of(m[0]), magnitude_of(m[1]))), 1e-30F);
    const E4m3Scale v_scale(lanes.largest(fmaxf(magnitude_of(v[0]), magnitude_of(v[1]))), 1e-30F);
    const auto change = [&](float first, float second) {
      return first * m_gain * ptx::reciprocal(ptx::root(second * v_gain) + eps);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store(&w[halves[half]], old_w[half] - (((old_w[half] * decay) + map(change, m[half], v[half])) * rate));
      store(&m_codes[halves[half]], m_scale.codes(m[half]));
      store(&v_codes[halves[half]], v_scale.codes(v[half]));
    }
    if (lanes.lane == 0) {
      m_scales[block] = m_scale.value();
      v_scales[block] = v_scale.value();
    }
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
