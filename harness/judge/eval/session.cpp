#include "judge/eval/session.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "judge/child/python_examiner.hpp"
#include "judge/child/remote_roles.hpp"
#include "judge/eval/rehearsal.hpp"
#include "judge/eval/score.hpp"
#include "judge/solution/description.hpp"
#include "judge/solution/task_code.hpp"
#include "judge/solution/toolchain.hpp"
#include "task/catalog.hpp"

namespace nearlight::harness {
namespace {

constexpr const char* kInstalledCode = "installed tasks";

// A fault on a GPU sticks to its process, where every later case would be blamed for it.
void require_sound(Device device) {
  try {
    synchronize(device);
  } catch (const DeviceError& error) {
    throw DeviceError(std::string("a task's own code has left the GPU unusable for this run (") +
                      error.what() + "); with a trace, --resume goes on from here");
  }
}

ChildPlan plan_check(const Task& task, const BuildTarget& target) {
  const std::filesystem::path file = task.folder / "check.py";
  const bool is_in_reference = task.format == Format::gpu_mode;
  if (!is_in_reference && !std::filesystem::exists(file))
    throw InvalidArgument("'" + task.folder.string() + "' has no check; add check.py");
  Solution check = is_in_reference ? python_reference(task).value() : read_solution(file);
  check.returns = true;
  ChildPlan plan = plan_child(check, task, target);
  put(plan.setup, "check", true);
  return plan;
}

PythonRoles plan_roles(const Solution& reference, const Task& task, const BuildTarget& target, bool forks,
                       const std::string& shared_kind) {
  const auto started = [&](ChildPlan plan) {
    plan.is_forked = forks;
    plan.comes_from = plan.goes_to = shared_kind;
    return plan;
  };
  PythonRoles roles{.reference = started(plan_reference(reference, task, target))};
  if (const auto file = task.folder / "baseline.py";
      task.definition.empty() && std::filesystem::exists(file)) {
    roles.baseline = started(plan_child(read_solution(file), task, target));
    roles.baseline->keeps_memory = false;
  }
  if (!task.cases.front().gate.measures.empty()) roles.check = started(plan_check(task, target));
  return roles;
}

bool compiles_as_it_runs(const Solution& code) {
  return std::ranges::any_of(code.info.sources, [](const SourceFile& source) {
    return source.content.find("compile") != std::string::npos;
  });
}

// Those that have started torch.compile are kept for code that needs it.
void let_share(ChildPlan& plan, const Solution& code, const std::string& kind) {
  if (kind.empty() || code.is_native()) return;
  plan.comes_from = plan.goes_to = kind + (compiles_as_it_runs(code) ? ", compiled" : "");
}

ChildPlan plan_peer(const Solution& peer, const Task& task, const BuildTarget& target) {
  ChildPlan plan = plan_child(peer, task, target);
  plan.is_forked = !peer.is_native();
  plan.keeps_memory = false;
  put(plan.setup, "compiles_each_case", true);
  put(plan.setup, "is_peer", true);
  let_share(plan, peer, is_installed(task) ? kInstalledCode : "");
  return plan;
}

std::vector<Peer> plan_peers(const Task& task, const BuildTarget& target, const SessionOptions& options) {
  std::vector<Peer> peers;
  for (const PeerFile& peer : peer_files(task)) {
    if (peer.only_on.value_or(target.device.kind) != target.device.kind) continue;
    if (options.rehearses && !is_compiled(peer.file) && !compiles_as_it_runs(read_solution(peer.file)))
      continue;
    peers.push_back({peer.name, [task, target, file = peer.file, seconds = options.timeout_seconds] {
                       return std::make_unique<RemoteRunner>(plan_peer(read_solution(file), task, target),
                                                             target.device, seconds);
                     }});
  }
  return peers;
}

bool is_copy_of(const Solution& solution, const std::filesystem::path& file) {
  return solution.kind == Solution::Kind::python && std::filesystem::exists(file) &&
         read_solution(file).info.sources.front().content == solution.info.sources.front().content;
}

// Returns whether one of them is the solution.
bool leave_out_twins(std::vector<Peer>& peers, const Task& task, const Solution& solution) {
  std::size_t twins = 0;
  for (const PeerFile& file : peer_files(task)) {
    if (is_copy_of(solution, file.file))
      twins += std::erase_if(peers, [&](const Peer& peer) { return peer.name == file.name; });
  }
  return twins > 0;
}

}  // namespace

Workbench::Workbench(Device device, const Protocol& protocol, std::uint64_t seed)
    : bench_{.device = device, .protocol = protocol, .seed = seed} {}

void Workbench::keep_spares() { bench_.spares = &spares_.emplace(bench_.device); }

const Bench& Workbench::ready() {
  if (!timer_) {
    bench_.stream = stream_.emplace(bench_.device).view();
    timer_ = make_timer(bench_.device, bench_.stream);
    bench_.timer = timer_.get();
    bench_.watch = &watch_.emplace(bench_.device);
  }
  return bench_;
}

const Bench& Workbench::ready_for(const Task& task) {
  ready();
  Ceilings& ceilings = bench_.ceilings;
  ceilings.flops_dtype = flops_dtype_on(bench_.device, flops_dtype_of(task));
  const bool has_flops = !task.definition.empty() ||
                         std::ranges::any_of(task.cases, [](const Case& spec) { return spec.flops > 0; });
  double& product_rate = product_rates_[ceilings.flops_dtype];
  const bool lacks_product = has_flops && product_rate == 0;
  if (std::ranges::any_of(task.cases, &Case::timed) && (ceilings.bytes_per_second == 0 || lacks_product)) {
    if (spares_) spares_->await();
    const Turns::Alone alone(bench_.turns);
    if (ceilings.bytes_per_second == 0)
      ceilings.bytes_per_second = measure_copy_rate(bench_.device, bench_.stream, *timer_);
    if (lacks_product)
      product_rate = measure_product_rate(bench_.device, bench_.stream, *timer_, ceilings.flops_dtype);
  }
  ceilings.flops_per_second = has_flops ? product_rate : 0;
  return bench_;
}

Session::Session(const Task& task, const Solution& solution, const SessionOptions& options,
                 Workbench& workbench)
    : trusted_(options.trusted && (!options.in_set || is_installed(task))),
      solution_files_(std::make_shared<Footprint>(solution.folder())),
      task_files_(std::make_shared<Footprint>(std::filesystem::absolute(task.folder / "."))) {
  BuildTarget for_solution = options.target;
  for_solution.footprint = solution_files_;
  BuildTarget for_task = options.target;
  for_task.footprint = task_files_;
  const Device device = options.target.device;
  const bool native = solution.is_native();
  const bool in_child = !native || !trusted_;
  const std::optional<Solution> reference = python_reference(task);
  // One task on a GPU starts its children anew, so that they import PyTorch while this process starts CUDA.
  const bool forks = options.in_set || !device.is_cuda();
  // Where a problem's reference meets only itself, there is nobody's solution to keep apart.
  const bool is_self_test = options.in_set && solution.is_reference && !task.definition.empty();
  const char* foreign_kind = is_self_test ? kProblemCode : "";
  const std::string shared_kind = is_installed(task) ? kInstalledCode : foreign_kind;
  std::optional<PythonRoles> python;
  std::optional<TaskCode> code;
  RemoteRoles roles(options.timeout_seconds);
  RoleProcesses processes;
  const bool is_installed_solution = options.trusted && is_installed(task);
  const bool is_the_baseline = is_installed_solution && is_copy_of(solution, task.folder / "baseline.py");
  if (reference) {
    python = plan_roles(*reference, task, for_task, forks, shared_kind);
    python->runs_baseline = !is_the_baseline && !options.rehearses;
    if (options.rehearses) python->check.reset();
  } else if (trusted_ || is_installed(task)) {
    code = build_examiner_code(task, for_task);
  } else {
    code = build_examiner_code(task, for_task, std::bind_front(&RemoteRoles::start, &roles));
    processes = roles.wait();
  }
  std::optional<Program> program;
  const bool is_own = is_self_test || is_installed_solution;
  Spares* spares = native || is_own ? nullptr : workbench.spares();
  try {
    if (in_child) {
      plan_ = plan_child(solution, task, for_solution);
      plan_.is_forked = forks && !native;
      if (is_own) {
        let_share(plan_, solution, shared_kind);
        put(plan_.setup, "compiles_each_case", true);
      } else if (spares != nullptr) {
        plan_.comes_from = spares->offer_one();
      }
    } else {
      program = Program::load_file(module_of(solution, for_solution), "solution").in_mode(task.fast);
    }
  } catch (const BuildFailure& failure) {
    build_failure_ = failure;
  }
  if (options.times_peers_of(task)) peers_ = plan_peers(task, for_task, options);
  if (options.rehearses && native && peers_.empty()) return;

  // Children start CUDA while this process does. They would spoil a CPU's ceilings, and other jobs' times.
  const auto make_ready = [&] { bench_ = options.rehearses ? workbench.ready() : workbench.ready_for(task); };
  if (!device.is_cuda() || workbench.is_shared()) make_ready();
  std::unique_ptr<RemoteRunner> child;
  if (!build_failure_ && in_child)
    child = std::make_unique<RemoteRunner>(plan_, device, options.timeout_seconds);
  if (child && spares != nullptr) spares->refill();
  if (!build_failure_ && python) examiner_ = make_python_examiner(*python, device, options.timeout_seconds);
  make_ready();
  if (code) examiner_ = make_examiner(*code, bench_, processes);

  heading_ = begin_evaluation(task, bench_);
  heading_.solution = solution.info;
  if (!native) heading_.solution.libraries = require_pytorch();
  if (python && !python->baseline) heading_.baseline = "the reference, in PyTorch";
  if (code && !code->baseline) heading_.baseline = "none";
  for (const Peer& peer : peers_)
    heading_.baseline += (&peer == peers_.data() ? "; or, where one is faster, a peer: " : ", ") + peer.name;
  const bool is_a_peer = is_installed_solution && leave_out_twins(peers_, task, solution);
  bench_.solution_is_a_baseline = is_a_peer || is_the_baseline;
  if (child) {
    name_timer_of(*child);
    runner_ = std::move(child);
  } else if (program) {
    runner_ = std::make_unique<LocalRunner>(*program, device, bench_.stream, bench_.timer);
  }
}

// A solution that cannot even be loaded fails every case in the same way.
void Session::name_timer_of(RemoteRunner& child) {
  try {
    const Json& greeting = child.greeting();
    heading_.timer = text_at(greeting, "timer");
    heading_.timer_caveat = text_or(greeting, "caveat");
  } catch (const Error& error) {
    failed_start_ = {.verdict = verdict_of(error), .message = error.what(), .log = child.end_case()};
  }
}

CaseResult Session::evaluate(const Case& spec) {
  if (!build_failure_ && !failed_start_) {
    if (!trusted_) require_sound(bench_.device);
    CaseResult result = evaluate_case(spec, *examiner_, *runner_, bench_, peers_);
    if (!trusted_ && result.timing && examiner_->repeated_itself())
      result.warnings.emplace_back(
          "the inputs seem the same in every draw, so a solution that remembers its results would pass");
    return result;
  }
  CaseResult result = failed_start_ ? *failed_start_
                                    : CaseResult{.verdict = build_failure_->verdict(),
                                                 .message = build_failure_->what(),
                                                 .log = build_failure_->output()};
  result.spec = spec;
  result.bound_us = bound_us(spec, bench_.ceilings);
  return result;
}

std::vector<std::string> Session::rehearse(const Case& spec) {
  if (build_failure_) return {build_failure_->what()};
  if (failed_start_) return {failed_start_->message};
  const bool is_python = !heading_.solution.libraries.empty();
  if (!is_python && (!spec.timed || peers_.empty())) return {};
  return rehearse_case(spec, *examiner_, is_python ? runner_.get() : nullptr, bench_, peers_);
}

std::vector<SourceFile> Session::sources() const {
  std::vector<SourceFile> sources = heading_.solution.sources;
  if (heading_.solution.name.empty()) return sources;  // Nearlight's own is known by its commit
  for (const SourceFile& used : solution_files_->sources()) {
    if (std::ranges::count(sources, used.path, &SourceFile::path) == 0) sources.push_back(used);
  }
  return sources;
}

}  // namespace nearlight::harness
