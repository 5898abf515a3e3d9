#include "judge/eval/rehearsal.hpp"

#include "judge/eval/case_peers.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {

std::vector<std::string> rehearse_case(const Case& spec, Examiner& examiner, Runner* solution,
                                       const Bench& bench, std::span<Peer> peers) {
  const DeviceScope scope(bench.device);
  CasePeers others(spec.timed ? peers : std::span<Peer>());
  std::string cause;
  try {
    require_room(spec, bench.device);
    others.start();
    examiner.begin_case(spec);
    const Arguments& drawn = examiner.draw({.seed = bench.seed, .for_timing = spec.timed});
    others.make_first_calls(drawn, spec.outputs);
    if (solution != nullptr) {
      solution->begin_case();
      solution->call(drawn, spec.outputs, false);
    }
  } catch (const Error& error) {
    cause = error.what();
  }
  if (solution != nullptr) solution->end_case();
  examiner.end_case();
  std::vector<std::string> notes = others.notes();
  if (!cause.empty()) notes.push_back(cause);
  return notes;
}

}  // namespace nearlight::harness
