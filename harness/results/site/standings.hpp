// For each device and task, the fastest run of the whole task as it is now, and how near it is to its bound.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "results/record/store.hpp"
#include "task/task.hpp"

namespace nearlight::records {

/// Why a run under a task's name gives it no figure. The later ones come nearer to giving one.
enum class Shortfall : std::uint8_t { other_contract, some_cases, unranked, no_bound };

/// Shares are the bound over the time, so 1 is the speed of light.
struct Nearness {
  double share = 0;  ///< the geometric mean of the timed cases'
  double least_share = 0;
  std::string furthest_case{};  ///< the one with the least share; empty if only one is timed
  double time = 0;              ///< their geometric mean
  bool of_baseline = false;     ///< which was clearly faster than the run's solution
};

/// A task's fastest run that counts, or else the run that comes nearest to counting.
struct Standing {
  const Group* group = nullptr;
  const Run* run = nullptr;
  std::optional<Nearness> nearness{};
  Shortfall shortfall = Shortfall::no_bound;  ///< if it has no nearness
};

/// By a task's title, which tells its fast mode apart.
using DeviceStandings = std::map<std::string, Standing>;

/// It points into the tasks and the store, which must outlive it.
class Standings {
 public:
  explicit Standings(std::span<const harness::Task> tasks);

  /// `opened` is the record of `run`, which is one of `group`'s. A run of no task here is passed over.
  void consider(const Opened& opened, const Run& run, const Group& group);

  [[nodiscard]] std::span<const harness::Task> tasks() const { return tasks_; }
  [[nodiscard]] const std::map<std::string, DeviceStandings>& by_device() const { return by_device_; }

 private:
  /// What a record of all a task's cases would say of it, in canonical JSON.
  struct Contract {
    std::string operation;
    std::string correctness;
  };

  const Contract& contract_of(const harness::Task& task, bool fast);
  std::optional<Shortfall> shortfall_of(const Opened& opened, const harness::Task& task, bool fast);

  std::span<const harness::Task> tasks_;
  std::map<std::string, const harness::Task*> by_name_;
  std::map<std::pair<const harness::Task*, bool>, Contract> contracts_;
  std::map<std::string, DeviceStandings> by_device_;
};

/// The key of a task's standing in one of its modes.
std::string title_in_mode(const harness::Task& task, bool fast);

}  // namespace nearlight::records
