// A row is the states of one channel.
#include "kit/gpu/map.cuh"
#include "kit/gpu/row.cuh"

using namespace nearlight::kit;

namespace {

void solve(Call& call) {
  const auto x = call.input<Bfloat16, 3>(0);
  const auto dt = call.input<Bfloat16, 2>(1);
  const auto dt_bias = call.input<float, 1>(2);
  const auto a = call.input<float, 1>(3);
  const auto b = call.input<Bfloat16, 3>(4);
  const auto c = call.input<Bfloat16, 3>(5);
  const auto skip = call.input<float, 1>(6);
  const auto slots = call.input<int, 1>(7);
  const auto y = call.output<Bfloat16, 3>(0);
  const auto states = call.output<float, 4>(1);
  const Divisor channels(x.shape[2]);
  const Divisor heads(x.shape[1]);
  const Divisor heads_of_group(b.shape[1] > 0 ? x.shape[1] / b.shape[1] : 1);
  for_rows<4>(call, x.size(), states.shape[3], 4, [=] __device__(Row<4> & row) {
    const int sequence = heads.quotient(channels.quotient(row.index));
    const int head = heads.remainder(channels.quotient(row.index));
    const int group = heads_of_group.quotient(head);
    float* const own = &states(slots[sequence], head, channels.remainder(row.index), 0);
    const auto old = row.keep(own);
    const float input = x[row.index];
    const float passed = skip[head] * input;
    const float rate = a[head];
    const float step = softplus(dt(sequence, head) + dt_bias[head]);
    const float kept = expf(step * rate);
    const float output = row.reduce([&](auto at) {
      const auto writes = at.fetch(&b(sequence, group, 0));
      const auto reads = at.fetch(&c(sequence, group, 0));
      const Floats<4> state = (old(at) * kept) + (widened(writes) * (step * input));
      at.store(own, state);
      return sum_of(state * widened(reads));
    });
    if (row.leads()) y[row.index] = output + passed;
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
