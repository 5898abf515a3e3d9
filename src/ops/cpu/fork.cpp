// GCC's OpenMP keeps its threads between parallel regions. A forked child lacks them, and would wait for them
// for ever. So they end before each fork, as OpenBLAS's do, and either process starts new ones when it must.
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>

namespace nearlight {
namespace {

using Pause = decltype(&omp_pause_resource_all);

/// Looked up in the OpenMP that serves this library, which may be an older one that PyTorch has brought.
Pause find_pause() noexcept {
  Dl_info found{};
  if (dladdr(reinterpret_cast<void*>(&omp_get_max_threads), &found) == 0) return nullptr;
  void* const openmp = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return openmp == nullptr ? nullptr : reinterpret_cast<Pause>(dlsym(openmp, "omp_pause_resource_all"));
}

[[gnu::constructor]] void prepare_for_forks() {
  static const Pause end_threads = find_pause();
  if (end_threads != nullptr) pthread_atfork([] { end_threads(omp_pause_soft); }, nullptr, nullptr);
}

}  // namespace
}  // namespace nearlight
