#include "jobs.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>

#include "base/text.hpp"
#include "captured_stream.hpp"
#include "nearlight/error.hpp"
#include "set_members.hpp"

namespace nearlight::cli {
namespace {

pid_t start_job(const std::function<void()>& job) {
  const pid_t parent = getpid();
  std::cout.flush();
  const pid_t id = fork();
  if (id < 0) throw Error(std::string("cannot start a job: ") + std::strerror(errno));
  if (id > 0) return id;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  int status = 0;
  try {
    if (getppid() == parent) job();
  } catch (const std::exception&) {
    status = 1;
  }
  std::exit(status);  // without unwinding, which would remove the parent's scratch files
}

}  // namespace

Jobs::Jobs(std::vector<std::string> names) : names_(std::move(names)) {
  void* memory = mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw OutOfMemory("sharing a page with the jobs: out of memory");
  counts_ = {new (memory) Counts{}, [](Counts* counts) { munmap(counts, sizeof(Counts)); }};
}

void Jobs::run(std::size_t count, const std::function<void()>& job) const {
  std::signal(SIGCHLD, SIG_DFL);
  std::map<pid_t, std::size_t> taken_at_start;
  const auto start = [&] {
    const std::size_t taken = counts_->taken;
    taken_at_start.emplace(start_job(job), taken);
  };
  for (std::size_t started = 0; started < std::min(count, names_.size()); ++started) start();
  for (pid_t id = 0; (id = TEMP_FAILURE_RETRY(wait(nullptr))) > 0;) {
    const auto ended = taken_at_start.extract(id);
    // Where none can even begin, as without a device, there is no use in another.
    if (ended && ended.mapped() < counts_->taken && counts_->taken < names_.size()) start();
    if (taken_at_start.empty()) return;
  }
}

void Jobs::take_items(const std::function<void(std::size_t)>& work) const {
  for (std::size_t item = 0; (item = counts_->taken++) < names_.size();) {
    std::string output;
    std::string notes;
    {
      const CapturedStream captured_output(std::cout);
      const CapturedStream captured_notes(std::cerr);
      work(item);
      output = captured_output.text();
      notes = captured_notes.text();
    }
    std::cout << "[" + std::to_string(++counts_->done) + "/" + std::to_string(names_.size()) + "] " +
                     harness::printable(label_of(names_[item])) + "\n" + output
              << std::flush;
    std::cerr << notes;
  }
}

std::size_t usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

}  // namespace nearlight::cli
