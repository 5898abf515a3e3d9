#pragma once

#include <span>
#include <string>
#include <vector>

#include "judge/eval/examiner.hpp"

namespace nearlight::harness {

/// Calls the peers, and the solution unless it is null, once on one draw, so that what they compile is
/// cached. Nothing is checked or timed. Returns what went wrong.
std::vector<std::string> rehearse_case(const Case& spec, Examiner& examiner, Runner* solution,
                                       const Bench& bench, std::span<Peer> peers);

}  // namespace nearlight::harness
