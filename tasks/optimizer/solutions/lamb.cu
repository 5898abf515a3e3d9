// The first pass updates the moments and sums each chunk's squares. The second works out the change again.
#include "kit/gpu/list.cuh"

using namespace nearlight::kit;

namespace {

struct Adam {
  float m_gain;
  float v_gain;
  float decay;
  float eps;

  __device__ float operator()(float w, float m, float v) const {
    return (decay * w) + (m * m_gain * ptx::reciprocal(ptx::root(v * v_gain) + eps));
  }
};

void solve(Call& call) {
  const Bfloat16* const gradient = call.input<Bfloat16, 1>(0).data;
  const auto offsets = call.input<int, 1>(1);
  const auto step = static_cast<double>(int_input(call, 2));
  const float rate = float_input(call, 3);
  const Adam change{static_cast<float>(1 / (1 - pow(0.9, step))),
                    static_cast<float>(1 / (1 - pow(0.95, step))), float_input(call, 4),
                    float_input(call, 5)};
  const auto w = call.output<float, 1>(0);
  float* const m = call.output<float, 1>(1).data;
  float* const v = call.output<float, 1>(2).data;
  const auto squares = call.scratch<Floats<2>>(count_chunks(offsets, w.size()));
  for_chunks(call, offsets, w.size(), 14, [=] __device__(Row<4> & row, Chunk chunk) {
    const auto weights = row.keep(w.data);
    const auto old_m = row.keep(m);
    const auto old_v = row.keep(v);
    const auto g = row.keep(gradient);
    const Floats<2> sums = row.reduce([&](auto at) {
      const Floats<4> new_m = old_m(at) + ((g(at) - old_m(at)) * 0.1F);
      const Floats<4> new_v = old_v(at) + (((g(at) * g(at)) - old_v(at)) * 0.05F);
      at.store(m, new_m);
      at.store(v, new_v);
      const Floats<4> moved = map(change, weights(at), new_m, new_v);
      return Floats<2>{{sum_of(weights(at) * weights(at)), sum_of(moved * moved)}};
    });
    if (row.leads()) squares[chunk.number] = sums;
  });
  for_chunks(call, offsets, w.size(), 12, [=] __device__(Row<4> & row, Chunk chunk) {
    const auto weights = row.keep(w.data);
    const auto new_m = row.keep(m);
    const auto new_v = row.keep(v);
    Floats<2> sums{};
    for (int other = chunk.first + row.rank(); other <= chunk.last; other += row.size())
      sums = sums + squares[other];
    sums = row.total(sums);
    const float size = rate * (sums[0] > 0 ? sqrtf(sums[0] / sums[1]) : 1);
    row.each([&](auto at) {
      at.store(w.data, weights(at) - (map(change, weights(at), new_m(at), new_v(at)) * size));
    });
  });
}

}  // namespace

NEARLIGHT_ENTRY_WITH_SCRATCH(solve)
