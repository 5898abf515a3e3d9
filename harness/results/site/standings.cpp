#include "results/site/standings.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "judge/solution/task_code.hpp"
#include "results/record/compare.hpp"
#include "results/record/contract.hpp"

namespace nearlight::records {
namespace {

// A CPU with more threads has other ceilings, so it is another device.
std::string device_of(const Opened& opened) {
  const Json& document = opened.record.document();
  const std::string count = shown(document, "environment.spec.hardware.count");
  if (count.empty() || shown(document, "environment.spec.hardware.architecture").starts_with("sm_"))
    return opened.run.device;
  return opened.run.device + ", " + count + (count == "1" ? " thread" : " threads");
}

// The bound follows from these, and no digest of the workload covers them.
bool credits_the_same_work(const CaseRow& row, const harness::Case& spec) {
  return row.bytes.value_or(0) == static_cast<double>(spec.bytes) &&
         row.flops.value_or(0) == static_cast<double>(spec.flops);
}

std::optional<Nearness> nearness_of(const Opened& opened, const harness::Task& task, bool of_baseline) {
  std::vector<Estimate> shares;
  std::vector<Estimate> times;
  Nearness found{.of_baseline = of_baseline};
  for (std::size_t index = 0; index < task.cases.size(); ++index) {
    if (!task.cases[index].timed) continue;
    const CaseRow& row = opened.cases[index];
    if (!row.time || !row.bound) return std::nullopt;
    const double time = of_baseline ? row.baseline.value_or(0) : row.time->value;
    const double share = *row.bound / time;
    if (!std::isnormal(share)) return std::nullopt;
    if (shares.empty() || share < found.least_share) {
      found.least_share = share;
      found.furthest_case = row.label;
    }
    shares.push_back({share});
    times.push_back({time});
  }
  if (shares.empty()) return std::nullopt;
  if (shares.size() == 1) found.furthest_case.clear();
  found.share = geometric_mean_of(shares).value;
  found.time = geometric_mean_of(times).value;
  return found;
}

// A baseline that has passed the gate is a known solution too.
std::optional<Nearness> best_nearness_of(const Opened& opened, const harness::Task& task) {
  const auto own = nearness_of(opened, task, false);
  const auto baseline = nearness_of(opened, task, true);
  return own && baseline && own->time > (1 + kDefaultThreshold) * baseline->time ? baseline : own;
}

// Between equals the one that came first stays, which within a group is the ranking's order.
bool is_better_standing(const Standing& a, const Standing& b) {
  if (a.nearness && b.nearness) return a.nearness->time < b.nearness->time;
  if (a.nearness || b.nearness) return a.nearness.has_value();
  return std::tie(a.shortfall, a.run->date) > std::tie(b.shortfall, b.run->date);
}

}  // namespace

std::string title_in_mode(const harness::Task& task, bool fast) {
  return harness::Task{.name = task.name, .fast = fast}.title();
}

Standings::Standings(std::span<const harness::Task> tasks) : tasks_(tasks) {
  for (const harness::Task& task : tasks) by_name_.emplace(task.name, &task);
}

const Standings::Contract& Standings::contract_of(const harness::Task& task, bool fast) {
  if (const auto known = contracts_.find({&task, fast}); known != contracts_.end()) return known->second;
  const harness::Task in_mode = fast ? harness::in_fast_mode(task) : task;
  std::vector<harness::CaseResult> cases;
  cases.reserve(in_mode.cases.size());
  for (const harness::Case& spec : in_mode.cases) cases.push_back({.spec = spec});
  const std::string computation = harness::digest_of_computation(in_mode, {.device = Device::cpu()});
  return contracts_[{&task, fast}] = {canonical(operation_of(in_mode, computation).spec),
                                      canonical(correctness_object(cases, fast))};
}

std::optional<Shortfall> Standings::shortfall_of(const Opened& opened, const harness::Task& task, bool fast) {
  const Json& document = opened.record.document();
  const Contract& contract = contract_of(task, fast);
  if (!opened.run.measured_by_nearlight || shown(document, "operation.spec") != contract.operation)
    return Shortfall::other_contract;
  if (opened.cases.size() < task.cases.size()) return Shortfall::some_cases;
  if (shown(document, "workload.spec.correctness") != contract.correctness ||
      !std::ranges::equal(opened.cases, task.cases, credits_the_same_work))
    return Shortfall::other_contract;
  if (opened.run.revocation() != nullptr || opened.run.status != kPassed) return Shortfall::unranked;
  return opened.run.latency ? std::nullopt : std::optional(Shortfall::no_bound);
}

void Standings::consider(const Opened& opened, const Run& run, const Group& group) {
  // The digests cover these two, but not the title.
  const Json& document = opened.record.document();
  const auto named = by_name_.find(shown(document, "operation.spec.semantics.expression"));
  if (named == by_name_.end()) return;
  const harness::Task& task = *named->second;
  const bool fast = task.fast_limit && shown(document, "results.precision") == "fast";

  Standing standing{.group = &group, .run = &run};
  if (const auto shortfall = shortfall_of(opened, task, fast)) {
    standing.shortfall = *shortfall;
  } else {
    standing.nearness = best_nearness_of(opened, task);
  }
  const auto [kept, is_new] = by_device_[device_of(opened)].try_emplace(title_in_mode(task, fast), standing);
  if (!is_new && is_better_standing(standing, kept->second)) kept->second = standing;
}

}  // namespace nearlight::records
