// Notices what makes a time too long through no fault of the code that is timed.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "judge/timing/nvml.hpp"
#include "judge/timing/system.hpp"

namespace nearlight::harness {

class DisturbanceWatch {
 public:
  explicit DisturbanceWatch(Device device);

  /// Without a `gpu`, the timed code runs on `threads` of the CPU.
  DisturbanceWatch(System system, std::optional<Nvml> gpu, int threads);

  /// Before a case's first warm-up call.
  void begin();

  /// After each timed call.
  void look();

  /// What disturbed the calls since `begin`, each as a clause, such as "the CPU was loaded by other
  /// processes".
  std::vector<std::string> end();

 private:
  bool has_company();
  [[nodiscard]] double cores_to_spare(int cores) const;

  System system_;
  std::optional<Nvml> gpu_;
  int threads_;
  std::deque<CpuUse> readings_;  // at each `begin` and `end`, as far back as may be needed
  std::set<int> all_ours_;       // the last list without a stranger; finding our own processes takes long
  bool had_company_ = false;
  int looks_ = 0;
  std::map<std::string, int> throttles_;
};

}  // namespace nearlight::harness
