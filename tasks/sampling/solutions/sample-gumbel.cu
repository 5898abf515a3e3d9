#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

__device__ float uniform_of(unsigned seed, int token) {
  unsigned bits = seed + (static_cast<unsigned>(token) * 0x9E3779B9U);
  bits = (bits ^ (bits >> 16U)) * 0x21F0AAADU;
  bits = (bits ^ (bits >> 15U)) * 0x735A2D97U;
  return static_cast<float>(bits >> 8U) * 0x1p-24F;
}

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto temperatures = call.input<float, 1>(1);
  const auto seeds = call.input<int, 1>(2);
  const auto tokens = call.output<int, 1>(0);
  const auto of_row = [=] __device__(Row<8> & row) {
    const auto x = row.keep(row.of(logits), -INFINITY);
    const auto seed = static_cast<unsigned>(seeds[row.index]);
    const float rate = kLog2OfE / temperatures[row.index];
    const auto score = [&](float logit, int token) {
      return (logit * rate) - ptx::log2(negative_log(uniform_of(seed, token)));
    };
    const FirstLargest best =
        row.total(own_first_largest(row, [&](auto at) { return map(score, x(at), at.columns()); }));
    if (row.leads()) tokens[row.index] = best.value == -INFINITY ? 0 : best.place;
  };
  for_rows<8>(call, logits.shape[0], logits.shape[1], 2, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
