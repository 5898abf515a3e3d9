#include "ops/cpu/serial_blas.hpp"

#include <cblas.h>

#include <mutex>

namespace nearlight {
namespace {

std::mutex scope_mutex;
int open_scopes = 0;
int threads_to_restore = 1;

// OpenBLAS's OpenMP build sees for itself that it is inside a parallel region.
bool blas_has_own_pool() { return openblas_get_parallel() == OPENBLAS_THREAD; }

}  // namespace

SerialBlasScope::SerialBlasScope() {
  const std::scoped_lock lock(scope_mutex);
  if (open_scopes++ > 0 || !blas_has_own_pool()) return;
  threads_to_restore = openblas_get_num_threads();
  openblas_set_num_threads(1);
}

SerialBlasScope::~SerialBlasScope() {
  const std::scoped_lock lock(scope_mutex);
  if (--open_scopes == 0 && blas_has_own_pool()) openblas_set_num_threads(threads_to_restore);
}

}  // namespace nearlight
