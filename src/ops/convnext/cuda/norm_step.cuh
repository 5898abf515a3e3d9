// LayerNorm's backward step on eight channels of a token. With d = dZ W1 and e = d·wl,
//   du = r · (e − mean_c e − x̂ · mean_c(e·x̂)),   dwl = Σ_t d·x̂,   dbl = Σ_t d.
#pragma once

#include "cuda/element.cuh"

namespace nearlight::convnext::gpu {

/// Adds to a token's Σ e and Σ e·x̂.
__device__ inline void add_token_sums(float2& sums, const cuda::Octet& d, const cuda::Octet& normalized,
                                      const cuda::Octet& weight) {
#pragma unroll
  for (int i = 0; i < cuda::Octet::kSize; ++i) {
    const float e = d[i] * weight[i];
    sums.x += e;
    sums.y = fmaf(e, normalized[i], sums.y);
  }
}

struct NormParameterSums {
  cuda::Octet weight{};
  cuda::Octet bias{};

  __device__ void add(const cuda::Octet& d, const cuda::Octet& normalized) {
#pragma unroll
    for (int i = 0; i < cuda::Octet::kSize; ++i) {
      weight[i] = fmaf(d[i], normalized[i], weight[i]);
      bias[i] += d[i];
    }
  }
};

/// du, from the token's two means and its r.
__device__ inline cuda::Octet norm_gradient_of(const cuda::Octet& d, const cuda::Octet& normalized,
                                               const cuda::Octet& weight, float2 means, float rstd) {
  cuda::Octet gradient;
#pragma unroll
  for (int i = 0; i < cuda::Octet::kSize; ++i) {
    gradient[i] = rstd * fmaf(-normalized[i], means.y, fmaf(d[i], weight[i], -means.x));
  }
  return gradient;
}

}  // namespace nearlight::convnext::gpu
