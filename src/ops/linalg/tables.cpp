#include "ops/linalg/tables.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "runtime/per_device.hpp"

namespace nearlight::linalg {
namespace {

/// Before it takes more than this from pageable memory, the driver may wait for the stream.
constexpr std::size_t kLargestCopyWithoutWait = std::size_t{64} << 10U;

/// Plans' tables lie one after another in slabs, since CUDA waits for the whole device before it frees
/// memory. No place is used twice, so a kernel may still read the table of a plan that is gone.
class PlanShelf {
 public:
  explicit PlanShelf(Device device) : device_(device), stream_(device) {}

  /// Gives the address of the image's copy, which `slab` keeps alive.
  std::byte* store(std::span<const std::byte> image, std::shared_ptr<const Buffer>& slab) {
    std::byte* const place = take(image.size(), slab);
    copy_bytes(place, device_, image.data(), Device::cpu(), image.size(), stream_.view());
    stream_.synchronize();
    return place;
  }

 private:
  static constexpr std::size_t kSlabBytes = std::size_t{1} << 20U;

  std::byte* take(std::size_t bytes, std::shared_ptr<const Buffer>& slab) {
    std::shared_ptr<const Buffer> full;  // freed after the lock
    const std::scoped_lock lock(mutex_);
    if (!open_ || used_ + bytes > open_->bytes()) {
      full = std::exchange(open_, std::make_shared<const Buffer>(device_, std::max(bytes, kSlabBytes)));
      used_ = 0;
    }
    slab = open_;
    return static_cast<std::byte*>(open_->data()) +
           std::exchange(used_, used_ + round_up(bytes, kWorkspaceAlignment));
  }

  Device device_;
  Stream stream_;
  std::mutex mutex_;
  std::shared_ptr<const Buffer> open_;
  std::size_t used_ = 0;
};

}  // namespace

TableMemory Tables::upload(Device device, std::optional<StreamView> only_stream) const {
  const std::size_t bytes = image_.size();
  if (bytes == 0) return {};
  TableMemory memory;
  std::byte* base = nullptr;
  if (only_stream) {
    memory.of_call = Scratch(device, bytes, *only_stream);
    base = static_cast<std::byte*>(memory.of_call.data());
    for (std::size_t done = 0; done < bytes; done += kLargestCopyWithoutWait) {
      copy_bytes(base + done, device, image_.data() + done, Device::cpu(),
                 std::min(bytes - done, kLargestCopyWithoutWait), *only_stream);
    }
  } else {
    static PerDevice<PlanShelf> shelves;
    base = shelves.get(device.index, [&] { return PlanShelf(device); }).store(image_, memory.of_plans);
  }
  for (const Link& link : links_) link.set(link.pointer, base + link.start);
  return memory;
}

}  // namespace nearlight::linalg
