// A thread passes a token's logits through a sorted list in its registers. A key is a logit's rank among all
// bfloat16 values and then its expert, reversed.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"

using namespace nearlight::kit;

namespace {

template <int Most>
struct Route {
  Array<Bfloat16, 2> logits;
  Array<int, 2> experts;
  Array<float, 2> weights;

  __device__ void operator()(int token) const {
    const auto total = static_cast<int>(logits.shape[1]);
    const auto count = static_cast<int>(experts.shape[1]);
    auto best = pack_of<Most>([](int) { return INT32_MIN; });
    auto next = Place<8>{0, 0, total}.fetch(&logits(token, 0), Bfloat16(-INFINITY));
#pragma unroll 1
    for (int first = 0; first < total; first += 8) {
      const Floats<8> values = widened(next);
      if (first + 8 < total)
        next = Place<8>{first + 8, 0, total}.fetch(&logits(token, 0), Bfloat16(-INFINITY));
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int size = __float_as_int(fabsf(values[at]));
        int key = (values[at] < 0 ? -size : size) + (0xFFFF - first - at);
        best = map(
            [&](int held) {
              const int better = max(held, key);
              key = min(held, key);
              return better;
            },
            best);
      }
    }
    const auto logit = map(
        [](int key) { return copysignf(__int_as_float(abs(key & ~0xFFFF)), static_cast<float>(key)); }, best);
    const Place<Most> chosen{0, 0, count};
    const Floats<Most> shares = chosen.masked(quick_exp(logit - logit[0]));
    chosen.store(&experts(token, 0), map([](int key) { return ~key & 0xFFFF; }, best));
    chosen.store(&weights(token, 0), shares * ptx::reciprocal(sum_of(shares)));
  }
};

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto experts = call.output<int, 2>(0);
  const auto weights = call.output<float, 2>(1);
  const int count = extent(experts, 1);
  require(count <= 16 && logits.shape[1] <= 65528, "this solution chooses at most 16 of 65528 experts");
  if (count <= 2) {
    for_items(call, logits.shape[0], Route<2>{logits, experts, weights});
  } else if (count <= 8) {
    for_items(call, logits.shape[0], Route<8>{logits, experts, weights});
  } else {
    for_items(call, logits.shape[0], Route<16>{logits, experts, weights});
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
