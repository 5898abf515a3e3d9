#pragma once

namespace nearlight {

/// While one lives, a product runs on the thread that asks for it. OpenBLAS's own pool would otherwise fight
/// OpenMP's for the cores. The last one to end gives OpenBLAS its thread count back.
class SerialBlasScope {
 public:
  SerialBlasScope();
  ~SerialBlasScope();
  SerialBlasScope(const SerialBlasScope&) = delete;
  SerialBlasScope& operator=(const SerialBlasScope&) = delete;
};

}  // namespace nearlight
