#include "kit/gpu/logits.cuh"

using namespace nearlight::kit;

namespace {

// The teacher's exponentials, and their sum when each is weighed by its logit's lead over the student's.
struct Teacher {
  Exponentials sum;
  float lead = 0;
};

__device__ Teacher joined(Teacher a, Teacher b) {
  return {joined(a.sum, b.sum),
          joined(Exponentials{a.sum.top, a.lead}, Exponentials{b.sum.top, b.lead}).total};
}

void solve(Call& call) {
  const auto student = call.input<Bfloat16, 2>(0);
  const auto teacher = call.input<Bfloat16, 2>(1);
  const auto loss = call.output<float, 1>(0);
  const auto gradient = call.output<Bfloat16, 2>(1);
  const auto of_row = [=] __device__(Row<8> & row) {
    const auto s = row.keep(row.of(student), kLowest);
    const auto t = row.keep(row.of(teacher), kLowest);
    const auto tops = row.lanes.total(
        row.own([&](auto at) { return Pack<Largest, 2>{{{max_of(t.fetch(at))}, {max_of(s.fetch(at))}}}; }));
    const Floats<3> own = row.lanes.total(row.own([&](auto at) {
      const Floats<8> theirs = t(at);
      const Floats<8> ours = s(at);
      const Floats<8> weights = quick_exp(theirs - tops[0].value);
      return Floats<3>{
          {sum_of(weights), sum_of(weights * (theirs - ours)), sum_of(quick_exp(ours - tops[1].value))}};
    }));
    const auto both = row.over_warps(Both<Teacher, Exponentials>{{{tops[0].value, own[0]}, own[1]},
                                                                 {tops[1].value, own[2]}})
                          .total;
    const Exponentials p = both.first.sum;
    const Exponentials q = both.second;
    if (row.leads())
      loss[row.index] = (both.first.lead / p.total) + (q.top - p.top) + logf(q.total / p.total);
    row.each([&](auto at) { at.store(row.of(gradient), q.shares(s(at)) - p.shares(t(at))); });
  };
  for_rows<8>(call, student.shape[0], student.shape[1], 4, of_row, kBusyRows);
}

}  // namespace

NEARLIGHT_ENTRY(solve)
