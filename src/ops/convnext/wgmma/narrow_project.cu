// y = x + scale · ((gelu(x̂ Vᵀ + b)·κ) W2ᵀ + b2) for a narrow block. Z never leaves the registers.

#include "ops/convnext/wgmma/narrow_tiles.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace narrow_project_kernel {

// With three, one nearly always has products for the tensor cores while the others compute GELU.
constexpr int kGroups = 3;

enum Vector : std::uint8_t { kBias, kResponse, kVectors };

template <int Columns>
using Tiles = NarrowTiles<Columns, kGroups, 1, kVectors>;

template <class T, int Columns>
__device__ void add_panel(float (&sums)[Columns / 2], const typename Tiles<Columns>::Tokens& normalized,
                          const typename Tiles<Columns>::Stage& stage,
                          const float (&vectors)[kVectors][kNarrowHidden], int k) {
  float z[kPanelColumns / 2];
  start_product<T, kAlong>(z, normalized, [&](int step) { return stage.by_hidden(step); });
  ptx::wait_for_products<0>(z);
  Step operands[kPanelSteps];
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 bias = columns_of(vectors[kBias] + k, 2 * step + i / 2);
      const float2 response = columns_of(vectors[kResponse] + k, 2 * step + i / 2);
      const float* pair = z + 8 * step + 2 * i;
      operands[step][i] = pack_pair<T>(activate<T>(pair[0] + bias.x).value * response.x,
                                       activate<T>(pair[1] + bias.y).value * response.y);
    }
    start_step<T, kAlong>(sums, operands[step], stage.by_channel(step));
  }
  ptx::wait_for_products<0>(sums);
}

template <class T, int Columns>
__global__ void __launch_bounds__(Roles<kGroups>::kThreads, 1)
    narrow_project(const __grid_constant__ ForwardCall call,
                   const __grid_constant__ typename Tiles<Columns>::Maps maps, const NarrowRuns runs) {
  auto& shared = aligned_storage<typename Tiles<Columns>::Storage>();
  const Shape& shape = call.problem.shape;
  Tiles<Columns>::run(
      shape, runs, maps, shared,
      [&](int vector, std::int64_t sample, int k) {
        if (vector == kBias) return call.scratch.expand.bias[k];
        return call.problem.parameters.has_grn() ? call.scratch.response[sample * shape.hidden + k] : 1.0F;
      },
      [&](const auto& images, int3 /*corner*/, const TokenRows& place, auto& ring, const auto& vectors) {
        prefetch_residual(call, place, Columns);
        float sums[Columns / 2] = {};
#pragma unroll 1
        for (int k = 0; k < shape.hidden; k += kPanelColumns, ring.advance()) {
          add_panel<T, Columns>(sums, images[0], ring.wait(), vectors, k);
          ring.release();
        }
        store_output(call, WarpRows<T, Columns>::of(sums, shared.staging[warp_index()]), place);
      },
      [] {});
}

}  // namespace narrow_project_kernel
}  // namespace

void launch_narrow_project(const ForwardCall& call, StreamView stream) {
  using namespace narrow_project_kernel;
  const ForwardProblem& problem = call.problem;
  const NarrowRuns runs = NarrowRuns::of(problem.shape, kGroups, call.multiprocessors);
  with_tile<64, 96, 128>(problem, [&]<class T, int Columns>(T, std::integral_constant<int, Columns>) {
    using Own = Tiles<Columns>;
    const typename Own::Maps maps{
        {map_by_sample(problem, call.scratch.normalized, problem.shape.channels, kGroupTokens)},
        Own::by_hidden(call.scratch.expand.weight),
        Own::by_channel(call.scratch.project.weight)};
    launch<narrow_project<T, Columns>>(
        Roles<kGroups>::launch<typename Own::Storage>("narrow_project", stream, runs.blocks, 1), call, maps,
        runs);
  });
}

}  // namespace nearlight::convnext::wgmma
