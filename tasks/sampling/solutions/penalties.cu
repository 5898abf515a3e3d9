// A block has a slice of a vocabulary, and counts the history's tokens in it while its logits are on their
// way.
#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kThreads = 512;
constexpr int kTurns = 4;
constexpr int kSlice = kThreads * kTurns * 4;

void solve(Call& call) {
  const auto logits = call.input<Bfloat16, 2>(0);
  const auto history = call.input<int, 2>(1);
  const auto prompt_lengths = call.input<int, 1>(2);
  const auto lengths = call.input<int, 1>(3);
  const auto repetition = call.input<float, 1>(4);
  const auto frequency = call.input<float, 1>(5);
  const auto presence = call.input<float, 1>(6);
  const auto penalized = call.output<float, 2>(0);
  const int vocabulary = extent(logits, 1);
  const int slices = nearlight::ceil_div(vocabulary, kSlice);
  for_blocks<kThreads>(call, logits.shape[0] * slices, [=] __device__(int block, int thread) {
    __shared__ Stored<int, 4> marks[kSlice / 4];  // twice the count, and 1 for the prompt
    const int n = block / slices;
    const int first = block % slices * kSlice;
    const auto place = [&](int turn) {
      return Place<4>{first + (((turn * kThreads) + thread) * 4), 0, vocabulary};
    };
    const auto given = pack_of<kTurns>([&](int turn) { return place(turn).fetch(&logits(n, 0)); });
    const int prompt = prompt_lengths[n];
    const int length = lengths[n];
    const Floats<3> penalty{{repetition[n], frequency[n], presence[n]}};
    for (int turn = 0; turn < kTurns; ++turn) marks[(turn * kThreads) + thread] = {};
    __syncthreads();
    for (int start = thread * 4; start < length; start += kThreads * 4) {
      const auto tokens = Place<4>{start, 0, length}.fetch(&history(n, 0), -1);
#pragma unroll
      for (int next = 0; next < 4; ++next) {
        const auto token = static_cast<unsigned>(tokens[next] - first);
        if (token >= kSlice) continue;
        unsigned* const mark = &marks[token / 4].words[token % 4];
        if (start + next < prompt) {
          atomicOr(mark, 1U);
        } else {
          atomicAdd(mark, 2U);
        }
      }
    }
    __syncthreads();
    const float inverse = 1 / penalty[0];
    const auto lowered = [&](float logit, int mark) {
      if (mark > 0) logit *= logit > 0 ? inverse : penalty[0];
      return mark > 1 ? logit - (penalty[1] * static_cast<float>(mark >> 1)) - penalty[2] : logit;
    };
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      place(turn).store(&penalized(n, 0),
                        map(lowered, widened(given[turn]), widened(marks[(turn * kThreads) + thread])));
  });
}

}  // namespace

NEARLIGHT_ENTRY(solve)
