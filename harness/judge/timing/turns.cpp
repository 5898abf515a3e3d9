// A readers-writer lock that prefers writers, made of record locks on single bytes. All who want to time do
// so in a row, and only then does the work side by side go on: it would otherwise hold up each of them in
// turn.
#include "judge/timing/turns.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace nearlight::harness {
namespace {

constexpr off_t kWishToTime = 0;
constexpr off_t kMachine = 1;
constexpr off_t kAtWork = 2;

void set_lock(const FileDescriptor& file, off_t byte, short kind) {
  struct flock range{.l_type = kind, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1, .l_pid = 0};
  TEMP_FAILURE_RETRY(fcntl(file.get(), F_SETLKW, &range));
}

}  // namespace

Turns::Turns() : locks_(memfd_create("nearlight", MFD_CLOEXEC), "making a lock") {}

void Turns::join() const {
  set_lock(locks_, kAtWork, F_RDLCK);
  set_lock(locks_, kWishToTime, F_WRLCK);
  set_lock(locks_, kMachine, F_RDLCK);
  set_lock(locks_, kWishToTime, F_UNLCK);
}

void Turns::leave() const {
  set_lock(locks_, kMachine, F_UNLCK);
  set_lock(locks_, kAtWork, F_UNLCK);
  set_lock(locks_, kAtWork, F_WRLCK);
  set_lock(locks_, kAtWork, F_UNLCK);
}

Turns::Alone::Alone(const Turns* turns) : turns_(turns) {
  if (turns_ == nullptr) return;
  set_lock(turns_->locks_, kWishToTime, F_RDLCK);
  set_lock(turns_->locks_, kMachine, F_UNLCK);
  set_lock(turns_->locks_, kMachine, F_WRLCK);
}

Turns::Alone::~Alone() {
  if (turns_ == nullptr) return;
  set_lock(turns_->locks_, kMachine, F_UNLCK);
  set_lock(turns_->locks_, kWishToTime, F_UNLCK);
  turns_->join();
}

}  // namespace nearlight::harness
