#pragma once

#include <cstdint>

#include "ops/convnext/cpu/range.hpp"
#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::cpu {

/// A float32 image in either layout, addressed by sample, token within the sample, and channel.
struct StridedImage {
  float* data;
  std::int64_t sample_stride;
  std::int64_t token_stride;
  std::int64_t channel_stride;

  StridedImage(const Image& image, const Shape& shape)
      : data(static_cast<float*>(image.data)),
        sample_stride(std::int64_t{shape.sample_tokens()} * shape.channels),
        token_stride(image.layout == Layout::nhwc ? shape.channels : 1),
        channel_stride(image.layout == Layout::nhwc ? 1 : shape.sample_tokens()) {}

  [[nodiscard]] float* at(std::int64_t sample, std::int64_t token, std::int64_t channel) const {
    return data + sample * sample_stride + token * token_stride + channel * channel_stride;
  }
};

/// Writes each of `tokens`, counted over the whole batch, as a row of C channels times its sample's scale.
void gather_rows(const Image& image, const Shape& shape, Range tokens, SampleScale scale, float* rows);

/// Writes y = x + scale·row for each of `tokens`, which `rows` holds as rows of C channels.
void add_rows(const Image& x, const Shape& shape, Range tokens, SampleScale scale, const float* rows,
              const Image& y);

}  // namespace nearlight::convnext::cpu
