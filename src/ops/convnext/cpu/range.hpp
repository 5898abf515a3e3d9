#pragma once

#include <algorithm>
#include <cstdint>

namespace nearlight::convnext::cpu {

/// The indices from `begin` up to, but not including, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }

  /// One of `parts` nearly equal parts.
  [[nodiscard]] Range part(std::int64_t index, std::int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }

  /// One of the blocks of `width` indices; the last may be shorter.
  [[nodiscard]] Range block(std::int64_t index, std::int64_t width) const {
    return {begin + index * width, std::min(begin + (index + 1) * width, end)};
  }
};

}  // namespace nearlight::convnext::cpu
