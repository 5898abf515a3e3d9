#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "nearlight/device.hpp"
#include "nearlight/task.h"

namespace nearlight::harness {

struct Call {
  std::span<const DLTensor> inputs{};
  std::span<const DLTensor> outputs{};
  nearlight_task_context context{};
};

/// One piece of a task's code, behind the interface of nearlight/task.h.
class Program {
 public:
  using Run = decltype(nearlight_task_run);
  using Workspace = decltype(nearlight_task_workspace);

  Program(std::string role, std::function<Run> run, std::function<Workspace> workspace = {});

  /// Whether `load` would find a file.
  static bool exists(const std::filesystem::path& folder, const std::string& role, Device device);

  /// Loads `role`.cpu.so or `role`.cuda.so from `folder`, or else `role`.so, until the process ends.
  static Program load(const std::filesystem::path& folder, const std::string& role, Device device);

  /// These throw Error, with the role and the program's own message, if the program reports a failure.
  void run(Call call) const;
  [[nodiscard]] std::size_t workspace_bytes(Call call) const;

 private:
  std::string role_;
  std::function<Run> run_;
  std::function<Workspace> workspace_;
};

struct TaskCode {
  Program inputs;
  std::optional<Program> reference;  ///< a task whose only gate is its own check needs none
  std::optional<Program> baseline;
  Program solution;
  std::optional<Program> check{};

  static TaskCode load(const std::filesystem::path& folder, Device device);
};

}  // namespace nearlight::harness
