// A task as KernelIndex's operation, and its gates as a workload's correctness object.
#pragma once

#include <span>
#include <string>

#include "eval/result.hpp"
#include "record/json.hpp"

namespace nearlight::records {

inline constexpr std::string_view kComparator = "nearlight_gate";

Json operation_spec(const harness::Task& task);

/// The schema has no place for a case's shapes, strides, scalars and limits, so the description ends with
/// their digest: a looser gate makes another workload. So does the fast mode, which the description names.
Json correctness_object(std::span<const harness::CaseResult> cases, bool fast = false);

/// The axes of an operation that has these cases.
Json axes_of(std::span<const harness::Case> cases);

}  // namespace nearlight::records
