// The square column-major blocks of batched-matmul, batched-qr and batched-svd.
#pragma once

#include <cmath>

#include "kit/call.hpp"

namespace nearlight::blocks {

using kit::Index;

/// The tensors of each task come after its scalars: count, size, set and graded.
inline constexpr int kFirstTensor = 4;

/// Real numbers have no imaginary part in memory, and read as if it were 0.
struct Number {
  double real = 0;
  double imag = 0;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE Number conjugate() const { return {real, -imag}; }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE double magnitude() const { return sqrt((real * real) + (imag * imag)); }
  NEARLIGHT_HOST_DEVICE Number operator+(Number other) const {
    return {real + other.real, imag + other.imag};
  }
  NEARLIGHT_HOST_DEVICE Number operator*(double factor) const { return {real * factor, imag * factor}; }
  NEARLIGHT_HOST_DEVICE Number operator*(Number other) const {
    return {(real * other.real) - (imag * other.imag), (real * other.imag) + (imag * other.real)};
  }
};

struct Block {
  Index size;
  Index offset;       ///< in numbers
  Index first_value;  ///< the sum of the sizes before it
  Index parts;

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool has(Index row, Index column) const {
    return row < size && column < size;
  }
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index place(Index row, Index column) const {
    return (offset + row + (column * size)) * parts;
  }
  NEARLIGHT_HOST_DEVICE Number get(const double* buffer, Index row, Index column) const {
    const double* entry = buffer + place(row, column);
    return {entry[0], parts == 2 ? entry[1] : 0};
  }
  NEARLIGHT_HOST_DEVICE void set(double* buffer, Index row, Index column, Number value) const {
    double* entry = buffer + place(row, column);
    entry[0] = value.real;
    if (parts == 2) entry[1] = value.imag;
  }
};

struct Batch {
  Index count;
  Index largest;
  Index set;
  Index parts;  ///< 2 if complex
  Index numbers;
  bool graded;

  /// From the task's inputs, which lie in one array.
  static Batch of(const DLTensor& first) {
    const DLTensor* inputs = &first;
    const auto scalar = [&](int number) { return *static_cast<const Index*>(inputs[number].data); };
    const Index* shape = inputs[kFirstTensor].shape;
    const Batch batch{scalar(0), scalar(1), scalar(2), shape[1], shape[0], scalar(3) != 0};
    batch.validate();
    return batch;
  }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE bool is_equal() const { return set == 0; }
  [[nodiscard]] Index doubles() const { return numbers * parts; }

  /// Loops over (block, column, row) of this shape skip what a smaller block lacks.
  [[nodiscard]] kit::Shape<3> entries() const { return {count, largest, largest}; }

  [[nodiscard]] NEARLIGHT_HOST_DEVICE Index size(Index index) const {
    const Index large[] = {105, 224, 184, 80, 16};
    const Index small[] = {14, 28, 20, 7, 1};
    if (is_equal()) return largest;
    if (set == 1) return 4 + (37 * static_cast<int>(index) % 61);
    return set == 2 ? large[index % 5] : small[index % 5];
  }

  NEARLIGHT_HOST_DEVICE Block operator[](Index index) const {
    if (is_equal()) return {largest, index * largest * largest, index * largest, parts};
    Block block{size(0), 0, 0, parts};
    for (Index passed = 0; passed < index; ++passed) block = next(block, passed);
    return block;
  }

  /// On the host, in order.
  template <typename Body>
  void for_each_block(const Body& body) const {
    Block block = (*this)[0];
    for (Index index = 0; index < count; block = next(block, index++)) body(block);
  }

 private:
  [[nodiscard]] NEARLIGHT_HOST_DEVICE Block next(Block block, Index index) const {
    return {size(index + 1), block.offset + (block.size * block.size), block.first_value + block.size, parts};
  }

  void validate() const {
    bool fits = set >= 0 && set <= 3 && (parts == 1 || parts == 2) && largest > 0 && count > 0;
    for (Index index = 0; !is_equal() && index < count; ++index) fits = fits && size(index) <= largest;
    if (!fits || (*this)[count].offset != numbers) {
      throw kit::Failure(
          "in task.toml, SET must be 0 to 3, COMPLEX 0 or 1, N the largest size and E the sum of their "
          "squares");
    }
  }
};

inline double* input(const kit::Call& call, int number) {
  return call.input<double, 2>(kFirstTensor + number).data;
}
inline double* output(const kit::Call& call, int number) { return call.output<double, 2>(number).data; }

}  // namespace nearlight::blocks
