#include "ops/linalg/cpu/threads.hpp"

#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>

namespace nearlight::linalg::cpu {
namespace {

/// How many threads share a long batch.
int team_size(int allowed) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(allowed);
  std::atomic<int> size = 0;
  share_out({.matrices = 1000, .total = 1e12, .largest = 1e9},
            [&](std::int64_t, std::int64_t) { size = omp_get_num_threads(); });
  omp_set_num_threads(before);
  return size;
}

TEST(CpuThreads, AreNoMoreThanOpenBlasCanServe) { EXPECT_EQ(team_size(200), 64); }

TEST(CpuThreads, WorkOnBothSidesOfAFork) {
  ASSERT_EQ(team_size(3), 3);
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(team_size(3));
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFEXITED(status)) << "the child hung";
  EXPECT_EQ(WEXITSTATUS(status), 3);
  EXPECT_EQ(team_size(3), 3);
}

}  // namespace
}  // namespace nearlight::linalg::cpu
