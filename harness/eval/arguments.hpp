#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nearlight/runtime.hpp"
#include "nearlight/task.h"
#include "task/task.hpp"

namespace nearlight::harness {

/// Owns a list of arguments: the tensors in one allocation, each aligned to 256 bytes, and the scalars on the
/// host. The tensors can stand at any of `places` addresses.
class Arguments {
 public:
  Arguments(const std::vector<ArgumentSpec>& specs, Device device, std::size_t places = 1);

  [[nodiscard]] std::span<const DLTensor> tensors() const { return tensors_; }
  [[nodiscard]] const TensorView& view(std::size_t index) const { return views_[index]; }

  /// Moves to the next address and takes the values of `source`, whose specs begin with these.
  void move_and_copy(const Arguments& source, StreamView stream);

  /// Gives one tensor the values of another with the same spec.
  void assign(std::size_t index, const TensorView& source, StreamView stream) const;

  /// Sets every byte of the tensors.
  void fill(std::uint8_t byte, StreamView stream) const;

 private:
  [[nodiscard]] char* start() const;
  void point_at_place();

  std::vector<TensorView> views_;
  std::vector<DLTensor> tensors_;
  std::vector<std::optional<std::size_t>> offsets_;  // nothing for a scalar
  std::vector<std::int64_t> scalars_;                // their bits
  std::size_t bytes_ = 0;
  std::size_t places_;
  std::size_t place_ = 0;
  Buffer memory_;
};

}  // namespace nearlight::harness
