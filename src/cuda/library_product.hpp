// Plain large products by cuBLASLt, which is loaded when first needed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nearlight/device.hpp"
#include "nearlight/dtype.hpp"

namespace nearlight::cuda {

/// What cuBLASLt's manual recommends from Hopper on.
inline constexpr std::size_t kLibraryWorkspaceBytes = std::size_t{32} << 20U;

/// Which way the depth runs in the row-major operands.
enum class Depth : std::uint8_t {
  along_rows,       // result = left [rows, depth] · right [columns, depth]ᵀ
  down_columns,     // result = left [depth, rows]ᵀ · right [depth, columns]
  along_then_down,  // result = left [rows, depth] · right [depth, columns]
};

/// result = product + bias + addend, summed in float32. Every pointer is aligned to 16 bytes.
struct LibraryProduct {
  Depth order = Depth::along_rows;
  int rows = 0;
  int columns = 0;
  int depth = 0;
  DType operand_dtype = DType::bf16;
  const void* left = nullptr;
  const void* right = nullptr;
  DType result_dtype = DType::bf16;
  void* result = nullptr;
  const void* bias = nullptr;    // [columns] of the result's dtype, or null
  const void* addend = nullptr;  // like the result, or null
  bool allows_tf32 = false;      // float32 operands may be rounded to 11 bits
};

/// Whether cuBLASLt can be loaded.
bool has_library_products();

/// Runs on the current device, with the context's workspace. It repeats bit for bit.
void run(const LibraryProduct& product, const Context& context);

/// The same for float32 without the library: unrounded, and several times as slow. Rows are aligned too, and
/// the depth runs the same way in both operands.
void run_in_floats(const LibraryProduct& product, const Context& context);

/// Writes a float32 product's result as the sum of its `ranges` parts, which lie one after another.
void add_parts(const LibraryProduct& product, const float* parts, int ranges, StreamView stream);

}  // namespace nearlight::cuda
