#include "judge/timing/watch.hpp"

#include <omp.h>

#include <algorithm>
#include <utility>

namespace nearlight::harness {
namespace {

// The system counts in hundredths of a second, so a shorter case is judged with the time before it.
constexpr double kShortestSpanSeconds = 0.5;

// A median bears a few slow calls, and a GPU may report a slowdown whenever it changes its clock.
constexpr double kBearableShare = 0.25;

}  // namespace

DisturbanceWatch::DisturbanceWatch(Device device)
    : DisturbanceWatch(System(),
                       device.is_cuda() ? std::optional(Nvml(pci_address_of(device))) : std::nullopt,
                       omp_get_max_threads()) {}

DisturbanceWatch::DisturbanceWatch(System system, std::optional<Nvml> gpu, int threads)
    : system_(std::move(system)), gpu_(std::move(gpu)), threads_(threads), readings_{system_.cpu_use()} {}

void DisturbanceWatch::begin() {
  had_company_ = has_company();
  looks_ = 0;
  throttles_.clear();
  readings_.push_back(system_.cpu_use());
}

void DisturbanceWatch::look() {
  if (!gpu_) return;
  ++looks_;
  if (const std::string cause = gpu_->throttle(); !cause.empty()) ++throttles_[cause];
}

std::vector<std::string> DisturbanceWatch::end() {
  std::vector<std::string> found;
  int throttled = 0;
  for (const auto& [cause, count] : throttles_) throttled += count;
  if (throttled > kBearableShare * looks_) {
    const auto commonest =
        std::ranges::max_element(throttles_, {}, [](const auto& one) { return one.second; });
    found.push_back("the GPU was throttled by " + commonest->first);
  }
  if (had_company_ || has_company()) found.emplace_back("another process was on the GPU");

  const CpuUse now = system_.cpu_use();
  while (readings_.size() > 1 && now.clock - readings_[1].clock >= kShortestSpanSeconds)
    readings_.pop_front();
  const CpuUse& before = readings_.front();
  if (const double span = now.clock - before.clock; span > 0 && now.cores == before.cores) {
    if (now.by_others - before.by_others - now.uncertainty > cores_to_spare(now.cores) * span)
      found.emplace_back("the CPU was loaded by other processes");
    if (!gpu_ && now.over_quota - before.over_quota > kBearableShare * span)
      found.emplace_back("the CPU was throttled by the container's quota");
  }
  readings_.push_back(now);
  return found;
}

// In a container the driver may know our processes by other ids, and then only their number tells.
bool DisturbanceWatch::has_company() {
  if (!gpu_) return false;
  const std::set<int> listed = gpu_->processes();
  if (listed.empty() || listed == all_ours_) return false;
  const std::vector<int> own = system_.own_gpu_users();
  const auto known =
      static_cast<std::size_t>(std::ranges::count_if(own, [&](int id) { return listed.contains(id); }));
  if (listed.size() > (known > 0 ? known : std::max<std::size_t>(own.size(), 1))) return true;
  all_ours_ = listed;
  return false;
}

// A GPU needs a core for its launches and one for the judge. On the CPU, one thread that waits for its core
// holds up all the others, and even other cores take from the memory's bandwidth.
double DisturbanceWatch::cores_to_spare(int cores) const {
  const double third = cores / 3.0;
  return gpu_ ? std::max<double>(cores - 2, third)
              : std::min(std::max(cores - threads_, 0) + (1 / 3.0), third);
}

}  // namespace nearlight::harness
