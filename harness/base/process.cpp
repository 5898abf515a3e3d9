#include "base/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <sstream>

#include "base/files.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kKeptAtEachEnd = std::size_t{32} << 10U;

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(std::vector<std::string> settings) {
  const std::size_t given = settings.size();
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "=") + 1);
    const auto sets_it = [&](const std::string& setting) { return setting.starts_with(name); };
    if (std::none_of(settings.begin(), settings.begin() + static_cast<std::ptrdiff_t>(given), sets_it))
      settings.emplace_back(*entry);
  }
  return settings;
}

// Between fork and exec in a process with threads, only system calls are safe.
[[noreturn]] void become(char* const* arguments, char* const* environment, const char* folder,
                         std::vector<int>& descriptors, pid_t parent) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != parent) _exit(0);
  const rlimit none{0, 0};
  setrlimit(RLIMIT_CORE, &none);
  // If memory runs out, the system should end this process and not the judge.
  if (const int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC); score >= 0)
    std::ignore = write(score, "1000", 4);
  const auto count = static_cast<int>(descriptors.size());
  for (int& descriptor : descriptors) descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, count);
  for (int number = 0; number < count; ++number) dup2(descriptors[number], number);
  if (*folder == '\0' || chdir(folder) == 0) execve(arguments[0], arguments, environment);
  constexpr std::string_view kComplaint = "cannot start the program\n";
  std::ignore = write(STDERR_FILENO, kComplaint.data(), kComplaint.size());
  _exit(127);
}

// Negative if there is no new process.
pid_t spawn(std::vector<std::string> arguments, const std::vector<std::string>& settings,
            const fs::path& folder, std::vector<int> descriptors) {
  std::vector<std::string> environment = environment_with(settings);
  const std::vector<char*> argument_list = pointers_to(arguments);
  const std::vector<char*> environment_list = pointers_to(environment);
  // No signal may reach the keeper before it waits for one.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t self = getpid();
  const pid_t id = fork();
  if (id == 0) become(argument_list.data(), environment_list.data(), folder.c_str(), descriptors, self);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return id;
}

void end_child(pid_t id, int signal) {
  kill(id, signal);
  while (waitpid(id, nullptr, 0) < 0 && errno == EINTR) {
  }
}

fs::path keeper_program() { return installation() / "lib/nearlight/keeper"; }

// The judge's end of nearlight_child/forks.py.
class ForkServer {
 public:
  ForkServer() = default;
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  ~ForkServer() { stop(); }

  /// The new keeper, which is this process's child. Negative if the server has failed, as where PyTorch does
  /// not load; a child that is started anew then says why.
  pid_t fork_child(const Launch& launch, const std::vector<int>& descriptors) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (id_ < 0) start(launch);
    const pid_t keeper = id_ >= 0 && send_request(launch, descriptors) ? receive_id() : -1;
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    if (keeper < 0) stop();
    return keeper;
  }

 private:
  void start(const Launch& launch) {
    std::array<int, 2> ends{-1, -1};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
    channel_ = FileDescriptor(ends[0], "making a socket");
    const FileDescriptor theirs(ends[1], "making a socket");
    const FileDescriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC), "opening /dev/null");
    id_ =
        spawn(launch.arguments, {"PYTHONUNBUFFERED=1", "NEARLIGHT_FORKS_UNDER=" + keeper_program().string()},
              {}, {nothing.get(), nothing.get(), nothing.get(), theirs.get()});
  }

  void stop() {
    channel_ = {};
    if (id_ >= 0) end_child(std::exchange(id_, -1), SIGKILL);
  }

  [[nodiscard]] bool send_request(const Launch& launch, const std::vector<int>& descriptors) const {
    std::string settings;
    for (const std::string& setting : launch.environment) settings += setting + '\0';
    const std::size_t bytes = descriptors.size() * sizeof(int);
    std::vector<char> control(CMSG_SPACE(bytes));
    iovec text{settings.data(), settings.size()};
    msghdr message{};
    message.msg_iov = &text;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    const cmsghdr header{.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(control.data(), &header, sizeof(header));
    std::memcpy(&control[CMSG_LEN(0)], descriptors.data(), bytes);
    return sendmsg(channel_.get(), &message, MSG_NOSIGNAL) >= 0;
  }

  [[nodiscard]] pid_t receive_id() const {
    constexpr int kLongestImportMs = 120'000;
    pollfd watched{channel_.get(), POLLIN, 0};
    pid_t id = -1;
    const bool is_told = TEMP_FAILURE_RETRY(poll(&watched, 1, kLongestImportMs)) > 0 &&
                         recv(channel_.get(), &id, sizeof(id), 0) == sizeof(id);
    return is_told && id > 0 ? id : -1;
  }

  pid_t id_ = -1;
  FileDescriptor channel_;
};

}  // namespace

FileDescriptor::FileDescriptor(int number, const char* action) : number_(number) {
  if (number < 0) throw Error(std::string(action) + ": " + std::strerror(errno));
}

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

Deadline seconds_from_now(double seconds) {
  constexpr double kYear = 365 * 24 * 3600;
  return Deadline::clock::now() + std::chrono::duration_cast<Deadline::duration>(
                                      std::chrono::duration<double>(std::min(seconds, kYear)));
}

Process::Process(const Launch& launch) {
  std::array<int, 2> ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC);
  output_ = FileDescriptor(ends[0], "making a pipe");
  const FileDescriptor printer(ends[1], "making a pipe");
  fcntl(output_.get(), F_SETFL, O_NONBLOCK);
  const FileDescriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC), "opening /dev/null");

  std::vector<int> descriptors{nothing.get(), printer.get(), printer.get()};
  descriptors.insert(descriptors.end(), launch.descriptors.begin(), launch.descriptors.end());
  static ForkServer server;
  if (launch.is_forked) id_ = server.fork_child(launch, descriptors);
  if (id_ >= 0) return;
  std::vector<std::string> arguments = launch.arguments;
  arguments.insert(arguments.begin(), keeper_program());
  id_ = spawn(arguments, launch.environment, launch.folder, descriptors);
  if (id_ < 0) throw Error("cannot start " + launch.arguments.front() + ": " + std::strerror(errno));
}

Process::~Process() { end_child(id_, SIGTERM); }

// It stays a zombie, so that its number cannot pass to another process before the destructor.
bool Process::has_ended() {
  siginfo_t info{};
  if (waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return errno != EINTR;
  if (info.si_pid == 0) return false;
  (info.si_code == CLD_EXITED ? status_ : signal_) = info.si_status;
  return true;
}

bool Process::gather() {
  std::array<char, 1U << 16U> block;  // NOLINT(*-member-init)
  const ssize_t count = output_.get() < 0 ? -1 : read(output_.get(), block.data(), block.size());
  if (count == 0) output_ = {};
  if (count <= 0) return false;
  const std::string_view text(block.data(), static_cast<std::size_t>(count));
  const std::size_t for_head = std::min(text.size(), kKeptAtEachEnd - head_.size());
  head_ += text.substr(0, for_head);
  tail_ += text.substr(for_head);
  if (tail_.size() > kKeptAtEachEnd) tail_.erase(0, tail_.size() - kKeptAtEachEnd);
  printed_ += text.size();
  return true;
}

Process::Event Process::wait(int descriptor, Deadline deadline) {
  for (;;) {
    std::array<pollfd, 2> watched{{{output_.get(), POLLIN, 0}, {descriptor, POLLIN, 0}}};
    poll(watched.data(), watched.size(), output_.get() < 0 ? 1 : 50);
    const bool ended = watched[1].revents == 0 && has_ended();
    while (printed_ <= kMostOutput && Deadline::clock::now() < deadline && gather()) {
    }
    if (printed_ > kMostOutput) return Event::flooded;
    if (Deadline::clock::now() >= deadline) return Event::timed_out;
    if (watched[1].revents != 0) return Event::readable;
    if (ended) return poll(&watched[1], 1, 0) > 0 ? Event::readable : Event::ended;
  }
}

std::string Process::take_output() {
  const std::size_t lost = std::exchange(printed_, 0) - head_.size() - tail_.size();
  std::string text = std::exchange(head_, {});
  if (lost > 0) text += "\n[" + std::to_string(lost) + " bytes left out]\n";
  return text + std::exchange(tail_, {});
}

std::string Process::ending() const {
  if (signal_ == 0) return "exited with status " + std::to_string(status_);
  return "was killed by signal " + std::to_string(signal_) + " (" + strsignal(signal_) + ")" +
         (signal_ == SIGKILL ? ", perhaps for want of memory" : "");
}

Finished run_process(const Launch& launch, double seconds) {
  Process process(launch);
  const Process::Event event = process.wait(-1, seconds_from_now(seconds));
  Finished finished{.timed_out = event == Process::Event::timed_out, .output = process.take_output()};
  if (event == Process::Event::ended) {
    finished.succeeded = process.succeeded();
    finished.ending = process.ending();
  } else {
    finished.ending = finished.timed_out ? "did not end in time" : "printed over 64 MiB";
  }
  return finished;
}

std::optional<fs::path> find_program(const std::string& name) {
  const auto runs = [](const fs::path& file) {
    std::error_code ignored;
    return fs::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos)
    return runs(name) ? std::optional(fs::absolute(name)) : std::nullopt;
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "/usr/bin:/bin" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (const fs::path file = fs::path(folder) / name; runs(file)) return fs::absolute(file);
  }
  return std::nullopt;
}

}  // namespace nearlight::harness
