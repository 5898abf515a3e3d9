// A task's contract, with every expression evaluated for every case. docs/tasks.md describes the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "nearlight/tensor.hpp"
#include "task/check/gate.hpp"
#include "task/expression.hpp"
#include "task/flops_dtype.hpp"

namespace nearlight::harness {

inline constexpr std::int64_t kMostElements = std::int64_t{1} << 40U;

/// Whether a tensor of this shape has at most kMostElements, counting an empty axis as 1.
bool is_within_limit(const Dims& shape);

/// A tensor, or a scalar. Only a tensor that Python made may have gaps or repeats in memory.
struct ArgumentSpec {
  std::string name{};
  DType dtype = DType::f32;
  Dims shape{};
  Dims strides{};
  std::optional<double> scalar{};
  std::optional<double> limit{};  ///< an output's own, in place of the relative L2 gate's
  bool in_place = false;          ///< an output that starts as data from the input maker
  bool widen = true;              ///< whether the reference gives this output in float64 or complex128
  bool compare = true;            ///< false for an output that only the task's own check judges
  std::string narrow_dtype{};     ///< PyTorch's name for an 8-bit or 4-bit float, which is stored as uint8

  friend bool operator==(const ArgumentSpec&, const ArgumentSpec&) = default;
};
using Specs = std::vector<ArgumentSpec>;

/// Takes the names of `parse_dtype` and PyTorch's for its 8-bit and 4-bit floats. Throws InvalidArgument.
inline void set_dtype(ArgumentSpec& spec, const std::string& name) {
  const bool narrow = find_narrow_float(name) != nullptr;
  spec.dtype = narrow ? DType::u8 : parse_dtype(name);
  spec.narrow_dtype = narrow ? name : "";
}

/// As PyTorch names it.
inline std::string dtype_name(const ArgumentSpec& spec) {
  return spec.narrow_dtype.empty() ? std::string(name_of(spec.dtype)) : spec.narrow_dtype;
}

/// Somebody else's times for a case, on the device that `Task::published_by` names.
struct PublishedTimes {
  std::optional<double> baseline_us{};
  std::optional<double> bound_us{};
};

struct Case {
  std::size_t number = 0;  ///< from 1, in the file's order
  std::string label{};     ///< the axes that the case itself sets
  Axes axes{};             ///< those, and the task's
  std::vector<ArgumentSpec> inputs{};
  std::vector<ArgumentSpec> outputs{};
  std::int64_t bytes = 0;
  std::int64_t flops = 0;
  Gate gate{};
  bool timed = true;
  bool quick = false;
  PublishedTimes published{};
  std::string uuid{};                       ///< of a SOL-ExecBench workload
  std::string workload{};                   ///< its JSON
  std::vector<std::string> regimes{};       ///< each gets one checked draw, beside the ordinary ones
  std::map<std::string, Gate> own_gates{};  ///< of some outputs, by name, in place of `gate`

  /// What this output is compared under, if it is.
  [[nodiscard]] std::optional<Gate> gate_of(std::size_t output) const;

  /// What an input that the reference updates is compared under.
  [[nodiscard]] Gate gate_of_input(std::size_t input) const;
};

struct Task {
  std::filesystem::path folder{};
  std::string name{};  ///< "org/name"
  std::string description{};
  std::string family{};
  std::vector<std::string> keywords{};
  std::string cpu_baseline{};  ///< what the baseline is made of
  std::string cuda_baseline{};
  bool peers_on_request = false;
  std::optional<FlopsDtype> flops_dtype{};  ///< as its contract has it
  std::string published_by{};
  std::vector<Case> cases{};
  std::string definition{};            ///< a problem's JSON; empty for Nearlight's own format
  std::vector<std::string> notes{};    ///< what the user should hear once about the task's files
  std::optional<double> fast_limit{};  ///< the relative L2 limit of its fast mode, if it has one
  bool fast = false;                   ///< whether the cases' gates are that mode's
  Format format = Format::nearlight;
  std::filesystem::path file{};  ///< a task.yml, or a problem that shares its folder with others

  [[nodiscard]] const char* precision() const { return fast ? "fast" : "accurate"; }

  /// The name under which its results are kept, so that those of the two modes never mix.
  [[nodiscard]] std::string title() const { return fast ? name + " (fast)" : name; }
};

/// Reads `folder`/task.toml. Throws InvalidArgument with the file, the line and the cause.
Task load_task(const std::filesystem::path& folder);

/// The contract's, or for another benchmark's problem what its tensors allow.
FlopsDtype flops_dtype_of(const Task& task);

/// The task with the gates of its fast mode. Throws InvalidArgument if it has none.
Task in_fast_mode(Task task);

}  // namespace nearlight::harness
