#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/half.hpp"
#include "ops/channel_norm/problem.hpp"

namespace nearlight::channel_norm::cpu {
namespace {

void read_row(Rows rows, std::size_t row, std::span<float> values) {
  const std::size_t first = row * values.size();
  if (rows.dtype == DType::f32) {
    std::copy_n(static_cast<const float*>(rows.data) + first, values.size(), values.begin());
    return;
  }
  const std::span bits(static_cast<const std::uint16_t*>(rows.data) + first, values.size());
  std::ranges::transform(bits, values.begin(), rows.dtype == DType::bf16 ? widen_bfloat16 : widen_float16);
}

void write_row(Rows rows, std::size_t row, std::span<const float> values) {
  const std::size_t first = row * values.size();
  if (rows.dtype == DType::f32) {
    std::ranges::copy(values, static_cast<float*>(rows.data) + first);
    return;
  }
  std::ranges::transform(values, static_cast<std::uint16_t*>(rows.data) + first,
                         rows.dtype == DType::bf16 ? narrow_to_bfloat16 : narrow_to_float16);
}

std::vector<float> row_of(Rows vector, const Image& image, float if_missing) {
  std::vector<float> values(static_cast<std::size_t>(image.channels), if_missing);
  if (vector.data != nullptr) read_row(vector, 0, values);
  return values;
}

float mean_of(std::span<const float> a) {
  return static_cast<float>(std::reduce(a.begin(), a.end(), 0.0) / static_cast<double>(a.size()));
}

float mean_of_products(std::span<const float> a, std::span<const float> b) {
  return static_cast<float>(std::inner_product(a.begin(), a.end(), b.begin(), 0.0) /
                            static_cast<double>(a.size()));
}

/// Calls visit(worker, pixel, two rows to work in).
template <class Visit>
void for_each_pixel(const Image& image, const Plan& plan, const Visit& visit) {
  const auto channels = static_cast<std::size_t>(image.channels);
  const auto workers = static_cast<std::size_t>(plan.workers);
  const auto step = static_cast<std::size_t>(plan.pixels_per_step);
  std::vector<float> room(2 * workers * channels);
#pragma omp parallel for if (workers == Plan::kCpuWorkers)
  for (std::size_t worker = 0; worker < workers; ++worker) {
    const std::span own = std::span(room).subspan(2 * worker * channels, 2 * channels);
    for (std::size_t first = worker * step; first < image.pixels; first += workers * step) {
      for (std::size_t pixel = first; pixel < std::min<std::size_t>(first + step, image.pixels); ++pixel)
        visit(worker, static_cast<std::uint32_t>(pixel), own.first(channels), own.last(channels));
    }
  }
}

}  // namespace

void run(const Forward& problem, const Plan& plan) {
  const Forward& p = problem;
  const std::vector<float> weight = row_of(p.weight, p.image, 1);
  const std::vector<float> bias = row_of(p.bias, p.image, 0);
  for_each_pixel(p.image, plan, [&](std::size_t, std::uint32_t pixel, std::span<float> x, std::span<float>) {
    const int token = p.image.token_of(pixel);
    if (token == kLeftOut) return;
    read_row(p.x, pixel, x);
    const float mean = mean_of(x);
    for (float& value : x) value -= mean;
    const float rstd = 1 / std::sqrt(mean_of_products(x, x) + p.eps);
    for (std::size_t c = 0; c < x.size(); ++c) x[c] = (x[c] * rstd * weight[c]) + bias[c];
    write_row(p.y, static_cast<std::size_t>(token), x);
    if (p.mean != nullptr) p.mean[token] = mean;
    p.rstd[token] = rstd;
  });
}

void run(const Backward& problem, const Plan& plan) {
  const Backward& p = problem;
  const std::vector<float> weight = row_of(p.weight, p.image, 1);
  const auto channels = static_cast<std::size_t>(p.image.channels);
  const auto workers = static_cast<std::size_t>(plan.workers);
  const auto partial = [&](std::size_t sum, std::size_t worker, std::size_t c) -> float& {
    return p.partial_sums[(((sum * workers) + worker) * channels) + c];
  };
  std::fill_n(p.partial_sums, kSums * workers * channels, 0.0F);
  const auto visit = [&](std::size_t worker, std::uint32_t pixel, std::span<float> g, std::span<float> xhat) {
    const int token = p.image.token_of(pixel);
    if (token == kLeftOut) {
      std::ranges::fill(g, 0.0F);
      write_row(p.grad_x, pixel, g);
      return;
    }
    read_row(p.grad_y, static_cast<std::size_t>(token), g);
    read_row(p.saved, static_cast<std::size_t>(token), xhat);
    const float rstd = p.rstd[token];
    for (std::size_t c = 0; c < channels; ++c) {
      if (p.mean != nullptr) xhat[c] = (xhat[c] - p.mean[token]) * rstd;
      partial(0, worker, c) += g[c] * xhat[c];
      partial(1, worker, c) += g[c];
      g[c] *= weight[c];
    }
    const float mean = mean_of(g);
    const float along = mean_of_products(g, xhat);
    for (std::size_t c = 0; c < channels; ++c) {
      g[c] = rstd * (g[c] - mean - (xhat[c] * along));
      partial(2, worker, c) += g[c];
    }
    write_row(p.grad_x, pixel, g);
  };
  for_each_pixel(p.image, plan, visit);
  for (std::size_t sum = 0; sum < kSums; ++sum) {
    for (std::size_t c = 0; c < channels && p.sums[sum] != nullptr; ++c) {
      p.sums[sum][c] = 0;
      for (std::size_t worker = 0; worker < workers; ++worker) p.sums[sum][c] += partial(sum, worker, c);
    }
  }
}

}  // namespace nearlight::channel_norm::cpu
