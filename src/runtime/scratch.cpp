#include "runtime/scratch.hpp"

#include <string>
#include <utility>

#include "nearlight/error.hpp"

namespace nearlight {
namespace {

thread_local Lender current_lender;

}  // namespace

LenderScope::LenderScope(const Lender& lender) : outer_(std::exchange(current_lender, lender)) {}

LenderScope::~LenderScope() { current_lender = outer_; }

void empty_lenders_cache() {
  if (current_lender.empty_cache != nullptr) current_lender.empty_cache(current_lender.owner);
}

Scratch::Scratch(Device device, std::size_t bytes, StreamView stream) {
  const Lender lender = current_lender;
  if (lender.allocate == nullptr || !device.is_cuda() || bytes == 0) {
    pooled_ = Buffer(device, bytes, stream);
    return;
  }
  lent_ = {lender.allocate(lender.owner, bytes), {lender}};
  if (!lent_) {
    throw OutOfMemory("allocating " + std::to_string(bytes) + " bytes of scratch memory on " +
                      to_string(device) + ": out of memory");
  }
}

}  // namespace nearlight
