#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "judge/eval/examiner.hpp"

namespace nearlight::harness {

/// A task's peers over one case. One that fails is left out of the rest of it.
class CasePeers {
 public:
  explicit CasePeers(std::span<Peer> peers) : peers_(peers) {}

  [[nodiscard]] bool empty() const { return peers_.empty(); }

  /// Does not wait for their processes.
  void start();

  /// In these they compile and tune, which must be over before anything is timed.
  void make_first_calls(const Arguments& drawn, const Specs& outputs);

  /// The device holds the tensors of one at a time. An Error from `action` is the peer's.
  void for_each(const std::function<void(const std::string& name, Runner&)>& action);

  /// On those that have failed.
  [[nodiscard]] std::vector<std::string> notes() const;

  /// Whether one of them might not have failed without other jobs.
  [[nodiscard]] bool may_be_crowded_out() const { return may_be_crowded_out_; }

 private:
  void attempt(const std::function<void(Peer&)>& action);

  std::span<Peer> peers_;
  std::map<const Peer*, std::string> causes_;
  bool may_be_crowded_out_ = false;
};

}  // namespace nearlight::harness
