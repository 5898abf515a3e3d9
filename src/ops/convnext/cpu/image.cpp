#include "ops/convnext/cpu/image.hpp"

namespace nearlight::convnext::cpu {
namespace {

// Few enough planes to stay in L1 even when their stride is a power of two. C is a multiple of it.
constexpr int kPlanesAtOnce = 8;

}  // namespace

void gather_rows(const Image& image, const Shape& shape, Range tokens, SampleScale scale, float* rows) {
  const StridedImage from(image, shape);
  const std::int64_t channels = shape.channels;
  for (std::int64_t token = tokens.begin; token < tokens.end;) {
    const std::int64_t sample = token / shape.sample_tokens();
    const std::int64_t first = token % shape.sample_tokens();
    const std::int64_t count = std::min(tokens.end - token, shape.sample_tokens() - first);
    const float factor = scale(static_cast<int>(sample));
    const float* source = from.at(sample, first, 0);
    if (image.layout == Layout::nhwc) {
      for (std::int64_t i = 0; i < count * channels; ++i) rows[i] = factor * source[i];
    } else {
      for (std::int64_t plane = 0; plane < channels; plane += kPlanesAtOnce) {
        for (std::int64_t t = 0; t < count; ++t) {
          for (std::int64_t c = plane; c < plane + kPlanesAtOnce; ++c) {
            rows[t * channels + c] = factor * source[c * from.channel_stride + t];
          }
        }
      }
    }
    token += count;
    rows += count * channels;
  }
}

void add_rows(const Image& x, const Shape& shape, Range tokens, SampleScale scale, const float* rows,
              const Image& y) {
  const StridedImage from(x, shape);
  const StridedImage to(y, shape);
  const std::int64_t channels = shape.channels;
  for (std::int64_t token = tokens.begin; token < tokens.end;) {
    const std::int64_t sample = token / shape.sample_tokens();
    const std::int64_t first = token % shape.sample_tokens();
    const std::int64_t count = std::min(tokens.end - token, shape.sample_tokens() - first);
    const float factor = scale(static_cast<int>(sample));
    const float* source = from.at(sample, first, 0);
    float* result = to.at(sample, first, 0);
    if (x.layout == Layout::nhwc && y.layout == Layout::nhwc) {
      for (std::int64_t i = 0; i < count * channels; ++i) result[i] = source[i] + factor * rows[i];
    } else {
      for (std::int64_t c = 0; c < channels; ++c) {
        for (std::int64_t t = 0; t < count; ++t) {
          result[c * to.channel_stride + t * to.token_stride] =
              source[c * from.channel_stride + t * from.token_stride] + factor * rows[t * channels + c];
        }
      }
    }
    token += count;
    rows += count * channels;
  }
}

}  // namespace nearlight::convnext::cpu
