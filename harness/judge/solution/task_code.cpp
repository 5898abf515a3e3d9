#include "judge/solution/task_code.hpp"

#include <algorithm>

#include "base/files.hpp"
#include "base/sha256.hpp"
#include "judge/solution/choice.hpp"
#include "judge/solution/dependencies.hpp"
#include "nearlight/dlpack.hpp"
#include "task/catalog.hpp"
#include "task/default_inputs.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestPartMib = 4096;

struct RoleFile {
  fs::path file;
  bool is_host_code = false;  // it cannot take a GPU's tensors
};

std::optional<RoleFile> find_role(const fs::path& folder, const std::string& role, Device device) {
  if (const auto module = find_module(folder, role, device)) return RoleFile{*module};
  if (device.is_cuda() && fs::exists(folder / (role + ".cu"))) return RoleFile{folder / (role + ".cu")};
  for (const char* ending : {".cpp", ".c"}) {
    const fs::path file = folder / (role + ending);
    if (fs::exists(file)) return RoleFile{file, device.is_cuda() && !is_for_both_devices(read_source(file))};
  }
  if (const auto module = find_module(folder, role, Device::cpu())) return RoleFile{*module, true};
  return std::nullopt;
}

bool widens_an_output(const Task& task) {
  return std::ranges::any_of(task.cases.front().outputs, [](const ArgumentSpec& output) {
    return output.widen && widened(output.dtype) != output.dtype;
  });
}

// The reference serves where it takes the same arguments.
std::optional<RoleFile> find_baseline(const Task& task, Device device) {
  auto found = find_role(task.folder, "baseline", device);
  if (found && !found->is_host_code) return found;
  found = widens_an_output(task) ? std::nullopt : find_role(task.folder, "reference", device);
  return found && !found->is_host_code ? found : std::nullopt;
}

std::optional<Program> load_role(const std::optional<RoleFile>& found, const std::string& role,
                                 BuildTarget target, const RoleLoader& load) {
  if (!found) return std::nullopt;
  refuse_stale(found->file);
  if (found->is_host_code) target.device = Device::cpu();
  const fs::path module = found->file.extension() == ".so" ? found->file : build_module(found->file, target);
  if (load) return load(module, role, target.device);
  const Program program = Program::load_file(module, role);
  return found->is_host_code ? through_host(program) : program;
}

// A text is the same with any line ends.
std::string digest_of_part(const std::string& name, const std::string& bytes) {
  return name + '\0' + sha256_hex(bytes.find('\0') == std::string::npos ? plain_text(bytes) : bytes);
}

// A source's headers are known from its build, which the run then finds in the cache.
std::string digests_of_role(const RoleFile& role, BuildTarget target) {
  std::string digests;
  if (is_compiled(role.file)) {
    if (role.is_host_code) target.device = Device::cpu();
    target.footprint = std::make_shared<Footprint>(fs::absolute(role.file).parent_path());
    build_module(role.file, target);
    for (const SourceFile& part : target.footprint->sources())
      digests += digest_of_part(part.path, part.content);
    return digests;
  }
  auto files = dependencies_of(role.file);
  files.emplace(role.file.filename(), role.file);
  for (const auto& [name, place] : files) digests += digest_of_part(name, read_file(place, kLargestPartMib));
  return digests;
}

// Copies of tensors, which are dense, on the host. The memory stays from call to call: first touching it
// takes longer than most references do.
class HostCopies {
 public:
  std::span<const DLTensor> take(std::span<const DLTensor> originals, StreamView stream) {
    tensors_.assign(originals.begin(), originals.end());
    memory_.resize(originals.size());
    for (std::size_t index = 0; index < originals.size(); ++index) {
      const TensorView view = to_view(originals[index]);
      if (bytes_in(view) > memory_[index].bytes()) memory_[index] = Buffer(Device::cpu(), bytes_in(view));
      copy_bytes(memory_[index].data(), Device::cpu(), view.data, view.device, bytes_in(view), stream);
      synchronize(view.device);
      tensors_[index].data = memory_[index].data();
      tensors_[index].device = {kDLCPU, 0};
    }
    return tensors_;
  }

  void copy_back(std::span<const DLTensor> originals, StreamView stream) const {
    for (std::size_t index = 0; index < originals.size(); ++index) {
      const TensorView view = to_view(originals[index]);
      copy_bytes(view.data, view.device, memory_[index].data(), Device::cpu(), bytes_in(view), stream);
      synchronize(view.device);
    }
  }

 private:
  static std::size_t bytes_in(const TensorView& view) {
    return static_cast<std::size_t>(view.elements()) * size_of(view.dtype);
  }

  std::vector<Buffer> memory_;
  std::vector<DLTensor> tensors_;
};

}  // namespace

Program through_host(const Program& program) {
  const auto read = std::make_shared<HostCopies>();
  const auto written = std::make_shared<HostCopies>();
  return {"host code",
          [program, read, written](const DLTensor* inputs, std::size_t input_count, const DLTensor* outputs,
                                   std::size_t output_count, const nearlight_task_context* context) {
            const StreamView stream{context->stream};
            Call call{read->take({inputs, input_count}, stream),
                      written->take({outputs, output_count}, stream), *context};
            call.context.stream = nullptr;
            const Buffer workspace(Device::cpu(), program.workspace_bytes(call));
            call.context.workspace = workspace.data();
            call.context.workspace_bytes = workspace.bytes();
            program.run(call);
            written->copy_back({outputs, output_count}, stream);
            return 0;
          }};
}

std::vector<PeerFile> peer_files(const Task& task) {
  constexpr std::string_view kPrefix = "peer_";
  std::vector<PeerFile> peers;
  if (!task.definition.empty()) return peers;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(task.folder / ".", ignored)) {
    const std::string stem = file.stem();
    if (!stem.starts_with(kPrefix) || (file.extension() != ".py" && !is_compiled(file))) continue;
    PeerFile& peer = peers.emplace_back(PeerFile{stem.substr(kPrefix.size()), task.folder / file.filename()});
    if (peer.name.ends_with("_cpu")) peer.only_on = DeviceKind::cpu;
    if (peer.name.ends_with("_cuda")) peer.only_on = DeviceKind::cuda;
    if (peer.only_on) peer.name.erase(peer.name.rfind('_'));
    if (file.extension() == ".cu") peer.only_on = DeviceKind::cuda;
  }
  std::ranges::sort(peers, {}, &PeerFile::file);
  return peers;
}

std::vector<fs::path> examiner_files(const Task& task) {
  std::vector<fs::path> files;
  const auto add = [&](const std::string& name) {
    if (fs::is_regular_file(task.folder / name)) files.push_back(task.folder / name);
  };
  if (fs::exists(task.folder / "reference.py")) {
    add("reference.py");
    add("baseline.py");
    if (!task.cases.front().gate.measures.empty()) add("check.py");
  } else {
    for (const std::string role : {"inputs", "reference", "check", "baseline"}) {
      for (const char* ending : {".cpu.so", ".cuda.so", ".so", ".cu", ".cpp", ".c"}) add(role + ending);
    }
  }
  for (const PeerFile& peer : peer_files(task)) files.push_back(peer.file);
  return files;
}

std::string digest_of_task(const Task& task) {
  if (!task.definition.empty()) return sha256_hex(task.definition);
  std::string digests = sha256_hex(read_text_file(task.folder / "task.toml", 1));
  for (const fs::path& file : examiner_files(task))
    digests += file.filename().string() + read_solution(file).digest;
  return sha256_hex(digests);
}

std::string digest_of_computation(const Task& task, const BuildTarget& target) {
  if (!task.definition.empty()) return sha256_hex(text_at(parse_json(task.definition), "reference"));
  // Modules differ from compiler to compiler, so the build notes the digest of their sources.
  if (const fs::path noted = task.folder / "computation.sha256"; is_installed(task) && fs::exists(noted))
    return read_text_file(noted, 1).substr(0, 64);
  if (const fs::path python = task.folder / "reference.py"; fs::exists(python)) {
    const bool has_check = !task.cases.front().gate.measures.empty();
    return sha256_hex(digests_of_role({python}, target) +
                      (has_check ? digests_of_role({task.folder / "check.py"}, target) : ""));
  }
  std::string digests;
  for (const char* role : {"inputs", "reference", "check"}) {
    if (const auto found = find_role(task.folder, role, target.device))
      digests += digests_of_role(*found, target);
  }
  return sha256_hex(digests);
}

Solution own_solution(const Task& task, Device device) {
  // A problem's solution.cu or solution.py is a source of its solution.json, which says how to call it.
  if (const fs::path file = task.folder / "solution.json"; !task.definition.empty())
    return fs::exists(file) ? read_solution(file) : python_reference(task).value();
  // A plain solution.cpp gets the device's tensors as they are: it may well call a library.
  if (const auto found = find_role(task.folder, "solution", device);
      found && !(found->is_host_code && found->file.extension() == ".so")) {
    Solution solution = read_solution(found->file);
    if (solution.kind == Solution::Kind::module || is_installed(task)) solution.info = {};
    return solution;
  }
  for (const char* name : {"solution.py", "solution.json"}) {
    if (fs::exists(task.folder / name)) return read_solution(task.folder / name);
  }
  // Where Nearlight's solution is for a GPU, one of the task's peers stands in.
  if (const fs::path peer = task.folder / "solution_cpu.py"; is_installed(task) && fs::exists(peer))
    return read_solution(peer);
  if (auto reference = python_reference(task)) return *reference;
  const auto baseline = find_baseline(task, device);
  if (!baseline)
    throw InvalidArgument(task.name + " has no solution of its own for " + to_string(device) +
                          "; give one with `nearlight eval --solution`");
  Solution solution = read_solution(baseline->file);
  solution.info.name = "the baseline, as the task has no other for this device";
  return solution;
}

TaskCode build_examiner_code(const Task& task, const BuildTarget& target, const RoleLoader& load) {
  const auto role = [&](const char* name) {
    return load_role(find_role(task.folder, name, target.device), name, target, load);
  };
  const Gate& gate = task.cases.front().gate;
  const auto require = [&](bool needed, const std::string& name) {
    if (needed && !find_role(task.folder, name, target.device)) {
      throw InvalidArgument("'" + task.folder.string() + "' has no " + name + " for " +
                            to_string(target.device) + "; add " + name + ".cpp" +
                            (name == "reference" ? " or reference.py" : ""));
    }
  };
  require(gate.compares(), "reference");
  require(!gate.measures.empty(), "check");
  require(!has_default_inputs(task.cases.front()) || !task.cases.front().regimes.empty(), "inputs");
  return {.inputs = role("inputs").value_or(target.device.is_cuda() ? through_host(default_inputs())
                                                                    : default_inputs()),
          .reference = role("reference"),
          .baseline = load_role(find_baseline(task, target.device), "baseline", target, load),
          .solution = {"solution", {}},
          .check = role("check"),
          .may_update_inputs = !is_installed(task)};
}

TaskCode build_task_code(const Task& task, Device device) {
  if (python_reference(task))
    throw InvalidArgument(task.name + " has its reference in Python, which only `bench` and `eval` run");
  try {
    TaskCode code = build_examiner_code(task, {device});
    const Solution solution = default_solution(task, device);
    if (!solution.is_native())
      throw InvalidArgument(task.name + " has its solution in Python, which only `bench` and `eval` run");
    code.solution = Program::load_file(module_of(solution, {device}), "solution").in_mode(task.fast);
    return code;
  } catch (const BuildFailure& failure) {
    throw InvalidArgument(std::string(failure.what()) + ":\n" + failure.output());
  }
}

TaskCode TaskCode::load(const fs::path& folder, Device device) {
  return build_task_code(load_task(folder), device);
}

}  // namespace nearlight::harness
