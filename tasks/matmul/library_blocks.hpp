// A task's blocks as the library takes them.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "matmul/blocks.hpp"
#include "nearlight/linalg.hpp"

namespace nearlight::blocks {

class LibraryBatch {
 public:
  explicit LibraryBatch(const kit::Call& call)
      : batch_(Batch::of(call.input_tensor(0))), dtype_(batch_.parts == 2 ? DType::c128 : DType::f64) {
    const DLDevice& device = call.input_tensor(kFirstTensor).device;
    if (device.device_type == kDLCUDA) device_ = Device::cuda(device.device_id);
  }

  [[nodiscard]] bool is_equal() const { return batch_.is_equal(); }

  /// An equal batch, or the buffer of a ragged one.
  [[nodiscard]] TensorView matrices(double* data) const {
    if (!is_equal()) return TensorView::row_major(data, dtype_, device_, {batch_.numbers});
    const Index size = batch_.largest;
    return {data, dtype_, device_, {batch_.count, size, size}, {size * size, 1, size}};
  }

  [[nodiscard]] TensorView values(double* data) const {
    return TensorView::row_major(data, DType::f64, device_, {batch_.count, batch_.largest});
  }

  /// A plan depends only on the shapes, so it is made at the first call for them.
  template <typename Plan>
  [[nodiscard]] const Plan& plan() const {
    // Never destroyed, since the driver may be gone by the time that statics are.
    static auto* const plans = new std::map<std::tuple<Index, Index, DType, DeviceKind, int>, Plan>;
    const std::tuple key(batch_.set, batch_.count, dtype_, device_.kind, device_.index);
    if (const auto found = plans->find(key); found != plans->end()) return found->second;
    std::vector<linalg::Shape> shapes;
    batch_.for_each_block([&](const Block& block) { shapes.push_back({block.size, block.size}); });
    const std::vector<linalg::Block> blocks = linalg::packed(shapes);
    return plans->try_emplace(key, device_, dtype_, blocks, blocks, blocks).first->second;
  }

 private:
  Batch batch_;
  DType dtype_;
  Device device_{};
};

inline Context context_with_scratch(kit::Call& call, std::size_t bytes) {
  return {{call.context().stream}, call.scratch<char>(static_cast<Index>(bytes)).data, bytes};
}

}  // namespace nearlight::blocks
