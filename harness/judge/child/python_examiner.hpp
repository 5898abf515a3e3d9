// A task whose inputs, reference and check are Python.
#pragma once

#include "judge/child/remote.hpp"

namespace nearlight::harness {

struct PythonRoles {
  ChildPlan reference{};                ///< it makes the inputs too
  std::optional<ChildPlan> baseline{};  ///< without one, the reference is that too
  std::optional<ChildPlan> check{};
  bool runs_baseline = true;
};

/// Each role runs in a child of its own.
std::unique_ptr<Examiner> make_python_examiner(const PythonRoles& roles, Device device,
                                               double timeout_seconds);

}  // namespace nearlight::harness
