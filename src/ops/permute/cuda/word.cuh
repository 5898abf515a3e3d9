#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace nearlight::permutation {

/// The type that one instruction moves `Width` bytes as.
template <int Width>
using Word =
    std::conditional_t<Width == 1, std::uint8_t,
                       std::conditional_t<Width == 2, std::uint16_t,
                                          std::conditional_t<Width == 4, std::uint32_t,
                                                             std::conditional_t<Width == 8, uint2, uint4>>>>;

template <int Width>
__device__ Word<Width> load_word(const std::byte* from) {
  return *reinterpret_cast<const Word<Width>*>(from);
}

template <int Width>
__device__ void store_word(std::byte* to, Word<Width> word) {
  *reinterpret_cast<Word<Width>*>(to) = word;
}

}  // namespace nearlight::permutation
