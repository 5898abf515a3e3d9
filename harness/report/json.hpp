#pragma once

#include <string>

#include "eval/result.hpp"

namespace nearlight::harness {

/// The evaluation in the format "nearlight-bench", version 1, which docs/bench.md describes.
std::string to_json(const Evaluation& evaluation);

}  // namespace nearlight::harness
