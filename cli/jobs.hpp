// Work that several forked processes share.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace nearlight::cli {

class Jobs {
 public:
  /// A name for each item, in the order in which they are to be begun.
  explicit Jobs(std::vector<std::string> names);

  /// Calls `job` in each of `count` new processes, and waits for them. One that crashes or throws loses its
  /// item, and is replaced. This process must not have started CUDA or any thread.
  void run(std::size_t count, const std::function<void()>& job) const;

  /// For a job: calls `work` with the items that no other job has taken. What it prints for one comes out in
  /// one piece, under a line that shows the progress.
  void take_items(const std::function<void(std::size_t)>& work) const;

  [[nodiscard]] bool all_done() const { return counts_->done == names_.size(); }

 private:
  struct Counts {
    std::atomic<std::size_t> taken;
    std::atomic<std::size_t> done;
  };

  std::vector<std::string> names_;
  std::shared_ptr<Counts> counts_;  // in memory that the processes share
};

/// How many cores this process may use.
std::size_t usable_cores();

}  // namespace nearlight::cli
