// Memory that an operation needs during one call, and that its caller has not given it.
#pragma once

#include <cstddef>
#include <memory>

#include "nearlight/runtime.hpp"

namespace nearlight {

/// A caller's allocator for the memory of a call's GPU, as `nearlight_allocator` describes it.
struct Lender {
  void* (*allocate)(void* owner, std::size_t bytes) = nullptr;
  void (*release)(void* owner, void* memory) = nullptr;
  void* owner = nullptr;
  void (*empty_cache)(void* owner) = nullptr;  ///< gives the driver what it holds idle; only Python's has it
};

/// While it lives, the thread's scratch memory on a GPU comes from the lender, if that can allocate.
class LenderScope {
 public:
  explicit LenderScope(const Lender& lender);
  ~LenderScope();
  LenderScope(const LenderScope&) = delete;
  LenderScope& operator=(const LenderScope&) = delete;

 private:
  Lender outer_;
};

/// For a vendor's library, which takes its memory from the driver. It does nothing without such a lender.
void empty_lenders_cache();

/// For work in the order of the call's stream. It comes from the lender, or else from the pool.
class Scratch {
 public:
  Scratch() = default;
  Scratch(Device device, std::size_t bytes, StreamView stream);

  [[nodiscard]] void* data() const { return lent_ ? lent_.get() : pooled_.data(); }

 private:
  struct GiveBack {
    Lender lender;
    void operator()(void* memory) const { lender.release(lender.owner, memory); }
  };

  Buffer pooled_;
  std::unique_ptr<void, GiveBack> lent_;
};

}  // namespace nearlight
