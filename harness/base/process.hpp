// Other programs, started without a shell, held to limits, and ended together with all that they started.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace nearlight::harness {

class FileDescriptor {
 public:
  FileDescriptor() = default;
  /// Throws Error, naming `action`, if `number` is negative.
  FileDescriptor(int number, const char* action);
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_ = -1;
};

struct Launch {
  std::vector<std::string> arguments{};    ///< the first is the program's path
  std::filesystem::path folder{};          ///< to work in; by default this process's
  std::vector<std::string> environment{};  ///< NAME=value, beside this process's
  std::vector<int> descriptors{};          ///< they become its 3, 4 and so on
  /// Python's end of a child may be forked from a process that has imported PyTorch. That one is started with
  /// the first such launch's arguments, and has no `folder`.
  bool is_forked = false;
};

using Deadline = std::chrono::steady_clock::time_point;
Deadline seconds_from_now(double seconds);

class Process {
 public:
  enum class Event : std::uint8_t { readable, ended, timed_out, flooded };

  /// What it may print between two calls of `take_output`.
  static constexpr std::size_t kMostOutput = std::size_t{64} << 20U;

  explicit Process(const Launch& launch);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  /// Gathers its output until `descriptor` can be read, if it is not negative, or something else happens.
  Event wait(int descriptor, Deadline deadline);

  /// Both of its streams, with the middle left out of what is over 64 KiB.
  std::string take_output();

  /// These hold once it has ended.
  [[nodiscard]] bool succeeded() const { return signal_ == 0 && status_ == 0; }
  [[nodiscard]] int signal() const { return signal_; }
  [[nodiscard]] std::string ending() const;

 private:
  bool has_ended();
  bool gather();

  pid_t id_ = -1;  // of the keeper, the program's parent
  FileDescriptor output_;
  std::string head_;
  std::string tail_;
  std::size_t printed_ = 0;
  int status_ = -1;
  int signal_ = 0;
};

struct Finished {
  bool succeeded = false;
  bool timed_out = false;
  std::string ending{};  ///< such as "exited with status 1"
  std::string output{};
};

Finished run_process(const Launch& launch, double seconds);

/// A name is looked for on PATH; a path is only checked.
std::optional<std::filesystem::path> find_program(const std::string& name);

}  // namespace nearlight::harness
