// Where two arrays of 8-bit or 4-bit codes differ, found on the GPU.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/host_device.hpp"
#include "nearlight/device.hpp"

namespace nearlight::harness {

struct CodeArrays {
  const std::uint8_t* found;
  const std::uint8_t* wanted;
  const std::uint8_t* held;  ///< before an update, or null. Codes that neither side changed are left out.
  std::int64_t elements;
  unsigned bits;
};

NEARLIGHT_HOST_DEVICE inline std::uint8_t code_at(const std::uint8_t* bytes, unsigned bits, std::int64_t at) {
  if (bits == 8) return bytes[at];
  return static_cast<std::uint8_t>(at % 2 == 0 ? bytes[at / 2] % 16 : bytes[at / 2] / 16);
}

struct CodeDifference {
  std::int64_t at;
  std::uint8_t found;
  std::uint8_t wanted;
};

struct CodeDifferences {
  std::array<std::int64_t, 256> references;  ///< how often each code was compared
  std::vector<CodeDifference> list;          ///< in no order
};

/// Nothing if there are too many to list. Waits for the stream.
std::optional<CodeDifferences> find_code_differences(const CodeArrays& codes, Device gpu, StreamView stream);

}  // namespace nearlight::harness
