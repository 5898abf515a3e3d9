// Probabilities are scaled by V, which keeps their logarithms small and so exact enough. Those are to base 2.
#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

struct Terms {
  Floats<8> q;
  Floats<8> from_p;
  Floats<8> from_q;
};

void solve(Call& call) {
  const auto student = call.input<Bfloat16, 2>(0);
  const auto teacher = call.input<Bfloat16, 2>(1);
  const float beta = float_input(call, 2);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<Bfloat16, 2>(1);
  const auto size = static_cast<float>(student.shape[1]);
  const auto of_row = [=] __device__(Row<8> & row) {
    const auto s = row.keep(row.of(student), kLowest);
    const auto t = row.keep(row.of(teacher), kLowest);
    const auto sums =
        row.over_warps(Pack<Exponentials, 2>{{warp_exponentials(row, t), warp_exponentials(row, s)}}).total;
    const float lift_p = log2f(size / sums[0].total);
    const float lift_q = log2f(size / sums[1].total);
    const auto terms_at = [&](auto at) {
      const Floats<8> log_p = ((t(at) - sums[0].top) * kLog2OfE) + lift_p;
      const Floats<8> log_q = ((s(at) - sums[1].top) * kLog2OfE) + lift_q;
      const Floats<8> p = quick_exp2(log_p);
      const Floats<8> q = quick_exp2(log_q);
      const Floats<8> log_mixture =
          map([](float one) { return ptx::log2(one); }, (p * beta) + (q * (1 - beta)));
      return Terms{q, p * (log_p - log_mixture), q * (log_q - log_mixture)};
    };
    const Floats<2> totals = row.reduce([&](auto at) {
      const Terms terms = terms_at(at);
      return Floats<2>{{sum_of(at.masked(terms.from_p)), sum_of(at.masked(terms.from_q))}};
    });
    const float unit = kLogOf2 / size;
    if (row.leads()) loss[row.index] = ((beta * totals[0]) + ((1 - beta) * totals[1])) * unit;
    const float mean = totals[1] / size;
    row.each([&](auto at) {
      const Terms terms = terms_at(at);
      at.store(row.of(gradient), (terms.from_q - (terms.q * mean)) * ((1 - beta) * unit));
    });
  };
  for_rows<8>(call, student.shape[0], student.shape[1], 4, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
