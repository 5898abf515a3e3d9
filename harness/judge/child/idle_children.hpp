// On a GPU a new Python child takes half a second to start CUDA, and seconds to start torch.compile. So those
// that have run only code which needs no isolation wait here for more.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "base/process.hpp"
#include "judge/child/wire.hpp"

namespace nearlight::harness {

/// A process, with the judge's ends of its descriptors.
struct Child {
  FileDescriptor socket{};
  std::array<FileDescriptor, kBlocks> files{};
  FileDescriptor journal{};
  std::size_t journal_read = 0;
  std::unique_ptr<Process> process{};
};

/// `kind` says whose code it has run, and on which device. Past a few of them, the oldest is ended.
void keep_idle(const std::string& kind, Child child);

/// One that is still alive, if there is any.
std::optional<Child> take_idle(const std::string& kind);

}  // namespace nearlight::harness
