#include "timing/protocol.hpp"

#include <algorithm>

#include "nearlight/error.hpp"

namespace nearlight::harness {

Timing measure(Timer& timer, const Protocol& protocol, const Action& prepare, const Action& call) {
  if (protocol.timed_calls < 1) throw InvalidArgument("a measurement needs at least one timed call");
  for (int done = 0; done < protocol.warmup_calls; ++done) timer.time(prepare, call);

  Timing timing;
  std::vector<Sample> samples;
  for (int done = 0; done < protocol.timed_calls; ++done) {
    samples.push_back(timer.time(prepare, call));
    timing.samples_us.push_back(samples.back().us);
  }
  std::ranges::sort(samples, {}, &Sample::us);
  const Sample& lower = samples[(samples.size() - 1) / 2];
  timing.median_us = (lower.us + samples[samples.size() / 2].us) / 2;
  timing.timeline = lower.activities;
  return timing;
}

}  // namespace nearlight::harness
