#include "judge/solution/description.hpp"

#include <numeric>
#include <set>

#include "base/files.hpp"
#include "base/output_file.hpp"
#include "base/sha256.hpp"
#include "judge/solution/solution.hpp"
#include "judge/solution/toolchain.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

constexpr double kKernelBenchTolerance = 1e-4;

Gate gate_of_format(Format format) {
  const SolRules rules{.allow_negative_inf = true, .format = format};
  if (format == Format::gpu_mode) return {.measures = {{.name = "check_implementation"}}, .sol = rules};
  return {.elementwise = ElementwiseGate{kKernelBenchTolerance, kKernelBenchTolerance, 1}, .sol = rules};
}

Specs described_tensors(const Json& described, const char* side) {
  Specs specs = specs_from(items_at(described, side));
  for (ArgumentSpec& spec : specs) {
    if (!is_within_limit(spec.shape)) throw InvalidArgument(spec.name + " has over 2^40 elements");
    spec.widen = false;
  }
  return specs;
}

Case described_case(const Json& described, Format format) {
  const auto count = [&](const char* key) {
    return static_cast<std::int64_t>(std::min(number_at(described, key).value_or(0), 0x1p62));
  };
  const Json workload = parse_json(text_at(described, "workload"));
  Case spec{.label = text_at(described, "label"),
            .inputs = described_tensors(described, "inputs"),
            .outputs = described_tensors(described, "outputs"),
            .bytes = count("bytes"),
            .flops = count("flops"),
            .gate = gate_of_format(format),
            .timed = is_set(described, "timed"),
            .quick = !is_set(described, "timed"),
            .uuid = text_at(workload, "uuid"),
            .workload = text_at(described, "workload")};
  for (const auto& [name, extent] : members_at(workload, "axes"))
    spec.axes.push_back({name, extent.get<std::int64_t>()});
  return spec;
}

Json ask_for_description(const Task& task, const BuildTarget& target, double timeout_seconds,
                         bool shares_child) {
  ChildPlan plan = plan_reference(python_reference(task).value(), task, target);
  put(plan.setup, "describes", true);
  plan.is_forked = true;
  if (shares_child) plan.comes_from = plan.goes_to = kProblemCode;
  RemoteRunner child(plan, target.device, timeout_seconds);
  try {
    Json description = child.ask(object_of({{"do", "describe"}}));
    child.end_case();
    return description;
  } catch (const Error& error) {
    throw InvalidArgument(error.what());
  }
}

// The version does not change with each build, and what another build's Python learnt need not fit this
// one's.
std::string digest_of_describer() {
  std::set<std::string> digests;
  for (const fs::path& file : fs::directory_iterator(python_command().back())) {
    if (ending_of(file) == ".py") digests.insert(sha256_hex(read_file(file, 1)));
  }
  return std::accumulate(digests.begin(), digests.end(), std::string());
}

Json description_of(const Task& task, Device device, double timeout_seconds, bool shares_child) {
  constexpr std::size_t kLargestDescriptionMib = 64;
  // A problem may choose its shapes and dtypes by the device.
  std::string key = digest_of_describer() + (device.is_cuda() ? " cuda " : " cpu ") +
                    (task.folder / task.file.filename()).string();
  for (const LibraryVersion& library : require_pytorch()) key += '\n' + library.version;
  const fs::path kept = cache_folder() / "descriptions" / (sha256_hex(key).substr(0, 32) + ".json");
  const auto files = std::make_shared<Footprint>(task.folder);
  try {
    const Json earlier = parse_json(read_file(kept, kLargestDescriptionMib));
    if (files->still_fits(value_at(earlier, "files"))) return earlier;
  } catch (const InvalidArgument&) {  // NOLINT(bugprone-empty-catch): there is none yet
  }
  Json description =
      ask_for_description(task, {.device = device, .footprint = files}, timeout_seconds, shares_child);
  put(description, "files", files->summary());
  fs::create_directories(kept.parent_path());
  OutputFile(kept).write(canonical(description));
  return description;
}

}  // namespace

Task with_cases(Task task, Device device, double timeout_seconds, bool shares_child) {
  if (!is_described_by_python(task.format)) return task;
  naming(task.file, [&] {
    const Json description = description_of(task, device, timeout_seconds, shares_child);
    task.description = text_or(description, "description");
    task.cpu_baseline = task.cuda_baseline = "the reference, in PyTorch";
    task.definition = canonical(object_of({{"reference", text_at(description, "computation")}}));
    for (const Json& described : items_at(description, "cases")) {
      task.cases.push_back(described_case(described, task.format));
      task.cases.back().number = task.cases.size();
    }
  });
  return task;
}

}  // namespace nearlight::harness
