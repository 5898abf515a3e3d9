#include "judge/eval/case_peers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "judge/eval/failure.hpp"

namespace nearlight::harness {

void CasePeers::attempt(const std::function<void(Peer&)>& action) {
  for (Peer& peer : peers_) {
    try {
      if (!causes_.contains(&peer)) action(peer);
    } catch (const Error& error) {
      causes_.emplace(&peer, error.what());
      may_be_crowded_out_ = may_be_crowded_out_ || may_come_from_crowding(error);
      peer.runner.reset();
    }
  }
}

void CasePeers::start() {
  attempt([](Peer& peer) {
    if (!peer.runner) peer.runner = peer.start();
  });
}

void CasePeers::make_first_calls(const Arguments& drawn, const Specs& outputs) {
  for_each([&](const std::string& /*name*/, Runner& peer) {
    peer.begin_case();
    peer.call(drawn, outputs, false);
  });
}

void CasePeers::for_each(const std::function<void(const std::string&, Runner&)>& action) {
  start();
  attempt([&](Peer& peer) {
    action(peer.name, *peer.runner);
    peer.runner->end_case();
  });
}

std::vector<std::string> CasePeers::notes() const {
  std::map<std::string, std::vector<std::string>> untimed;  // by cause, as all may lack PyTorch
  for (const auto& [peer, cause] : causes_) untimed[cause].push_back(peer->name);
  std::vector<std::string> notes;
  notes.reserve(untimed.size());
  for (const auto& [cause, names] : untimed) {
    notes.push_back(names.size() == 1
                        ? fmt::format("the peer {} gets no time: {}", names.front(), cause)
                        : fmt::format("the peers {} get no time: {}", fmt::join(names, ", "), cause));
  }
  return notes;
}

}  // namespace nearlight::harness
