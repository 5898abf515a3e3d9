// For a narrow block: Z = x̂ Vᵀ + b again, dZ = ((G W2)·κ + A·q) · gelu′(Z), parts of db1, and du from e = dZ
// V. dZ is stored only for Q's product.

#include "ops/convnext/wgmma/narrow_tiles.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace narrow_gradient_kernel {

constexpr int kGroups = kNarrowGradientGroups;

enum Picture : std::uint8_t { kNormalized, kGradBranch, kImages };
enum Vector : std::uint8_t { kBias, kResponse, kFactor, kVectors };

template <int Columns>
using Tiles = NarrowTiles<Columns, kGroups, kImages, kVectors>;

template <int Columns>
struct SharedStorage {
  typename Tiles<Columns>::Storage tiles;
  float2 bias_sums[kNarrowGradientWarps][kNarrowHidden / kPanelColumns][kWarpSize];
};

// Of the thread's two rows, for [its column in an octet][octet].
using ColumnSums = float[2][kPanelColumns / 8];

// `presence` is 1 for a row that is a token, and else 0.
template <class T, int Columns>
__device__ void add_panel(float (&sums)[Columns / 2], Step (&operands)[kPanelSteps], ColumnSums& column_sums,
                          const typename Tiles<Columns>::Tokens (&images)[kImages],
                          const typename Tiles<Columns>::Stage& stage,
                          const float (&vectors)[kVectors][kNarrowHidden], int k, float2 presence) {
  float z[kPanelColumns / 2];
  float grad[kPanelColumns / 2];
  start_product<T, kDown>(z, images[kNormalized],
                          [&](int step) { return stage.by_channel_transposed(step); });
  start_product<T, kAlong>(grad, images[kGradBranch], [&](int step) { return stage.by_hidden(step); });
  ptx::wait_for_products<0>(z, grad);
#pragma unroll
  for (int octet = 0; octet < kPanelColumns / 8; ++octet) {
    const float2 bias = columns_of(vectors[kBias] + k, octet);
    const float2 response = columns_of(vectors[kResponse] + k, octet);
    const float2 factor = columns_of(vectors[kFactor] + k, octet);
    float2 rows[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int i = 4 * octet + 2 * row;
      rows[row] = {gpu::expanded_gradient(grad[i], activate<T>(z[i] + bias.x), response.x, factor.x),
                   gpu::expanded_gradient(grad[i + 1], activate<T>(z[i + 1] + bias.y), response.y, factor.y)};
      operands[octet / 2][octet % 2 * 2 + row] = pack_pair<T>(rows[row].x, rows[row].y);
    }
    column_sums[0][octet] = fmaf(rows[0].x, presence.x, rows[1].x * presence.y);
    column_sums[1][octet] = fmaf(rows[0].y, presence.x, rows[1].y * presence.y);
    if (octet % 2 == 1) start_step<T, kAlong>(sums, operands[octet / 2], stage.by_channel(octet / 2));
  }
  ptx::wait_for_products<0>(sums);
}

__device__ void wait_for_staging() {
  if (ptx::is_elected()) ptx::wait_for_stores_to_read();
  __syncwarp();
}

template <class T, int Columns>
__device__ void take_tile(const BackwardCall& call, const CUtensorMap& result, bool with_norm,
                          SharedStorage<Columns>& shared, int3 corner,
                          const typename Tiles<Columns>::Tokens (&images)[kImages], const TokenRows& place,
                          typename Tiles<Columns>::StageRing& ring,
                          const float (&vectors)[kVectors][kNarrowHidden]) {
  const int hidden = call.problem.shape.hidden;
  const int rows_left = place.end_token - place.first_token - product_row();
  Panel<kWarpRows>& staging = shared.tiles.staging[warp_index()];
  float sums[Columns / 2] = {};
#pragma unroll 1
  for (int k = 0; k < hidden; k += kPanelColumns, ring.advance()) {
    Step grad_expanded[kPanelSteps];
    ColumnSums column_sums;
    add_panel<T, Columns>(sums, grad_expanded, column_sums, images, ring.wait(), vectors, k,
                          {rows_left > 0 ? 1.0F : 0.0F, rows_left > 8 ? 1.0F : 0.0F});
    ring.release();
    if (!call.problem.wants_parameters()) continue;
    wait_for_staging();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) staging.store(grad_expanded[step], step);
    ptx::publish_operands();
    __syncwarp();
    if (ptx::is_elected())
      ptx::store_box(&result, {k, corner.y + warp_in_group() * kWarpRows, corner.z}, staging.address());
    __syncwarp();
    float2& total = shared.bias_sums[warp_index()][k / kPanelColumns][lane_index()];
    total = total + float2{scatter_sums<4>(column_sums[0]), scatter_sums<4>(column_sums[1])};
  }
  wait_for_staging();
  const auto rows = WarpRows<T, Columns>::of(sums, staging);
  if (with_norm) {
    store_norm_gradient(call, rows, place, [](TokenSums& /*whole_already*/) {});
  } else {
    store_rows(rows, place, call.scratch.grad_conv);
  }
}

template <class T, int Columns>
__global__ void __launch_bounds__(Roles<kGroups>::kThreads, 1)
    narrow_gradient(const __grid_constant__ BackwardCall call,
                    const __grid_constant__ typename Tiles<Columns>::Maps maps,
                    const __grid_constant__ CUtensorMap grad_expanded, bool with_norm) {
  auto& shared = aligned_storage<SharedStorage<Columns>>();
  const Shape& shape = call.problem.shape;
  if (warp_index() < kNarrowGradientWarps) {
    for (auto& panel : shared.bias_sums[warp_index()]) panel[lane_index()] = {};
  }
  Tiles<Columns>::run(
      shape, call.runs, maps, shared.tiles,
      [&](int vector, std::int64_t sample, int k) {
        if (vector == kBias) return call.scratch.folded_expand_bias[k];
        return (vector == kResponse ? call.scratch.response
                                    : call.scratch.activation_factor)[sample * shape.hidden + k];
      },
      [&](const auto& images, int3 corner, const TokenRows& place, auto& ring, const auto& vectors) {
        take_tile<T>(call, grad_expanded, with_norm, shared, corner, images, place, ring, vectors);
      },
      [&] {
        float* part = call.scratch.sliced_expand_bias.values +
                      (block_index() * kNarrowGradientWarps + warp_index()) * shape.hidden;
        for (int k = 2 * lane_index(); k < shape.hidden; k += kPanelColumns)
          *reinterpret_cast<float2*>(part + k) =
              shared.bias_sums[warp_index()][k / kPanelColumns][lane_index()];
      });
}

}  // namespace narrow_gradient_kernel
}  // namespace

void launch_narrow_gradient(const BackwardCall& call, StreamView stream) {
  using namespace narrow_gradient_kernel;
  const BackwardProblem& problem = call.problem;
  const auto image = [&](const OperandMatrix& matrix) {
    return map_by_sample(problem, matrix.data, matrix.columns, kGroupTokens);
  };
  with_tile<64, 96, 128>(problem, [&]<class T, int Columns>(T, std::integral_constant<int, Columns>) {
    using Own = Tiles<Columns>;
    const typename Own::Maps maps{{image(call.scratch.normalized), image(call.scratch.grad_branch)},
                                  Own::by_hidden(call.scratch.project_weight_t),
                                  Own::by_channel(call.scratch.expand_weight_t)};
    launch<narrow_gradient<T, Columns>>(
        Roles<kGroups>::launch<SharedStorage<Columns>>("narrow_gradient", stream, call.runs.blocks, 1), call,
        maps, map_by_sample(problem, call.scratch.grad_expanded.data, problem.shape.hidden, kWarpRows),
        fuses_norm(problem));
  });
}

}  // namespace nearlight::convnext::wgmma
