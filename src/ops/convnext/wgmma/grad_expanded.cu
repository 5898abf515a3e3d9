// dZ = ((G W2)·κ + A·q) · gelu′(Z), and parts of db1. TMA brings a tile of Z, and dZ replaces it in place.
// Beyond the sample both G and Z read as zero, so dZ is zero there.

#include "ops/convnext/wgmma/hidden_tiles.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace grad_expanded_kernel {

using Product = HiddenProduct<3>;

struct Maps {
  Product::Maps product;
  CUtensorMap expanded;
  CUtensorMap grad_expanded;
};

struct SharedStorage {
  HalfTile staged[2][2];  // [warpgroup][half]
  Product::Storage product;
  std::uint64_t loaded[2][2];
};

template <class T>
struct Epilogue {
  const BackwardCall& call;
  const Maps& maps;
  SharedStorage& shared;
  int group;
  int phases = 0;  // a bit for each half
  int last_half = 0;

  struct Rows {
    float response[2];
    float factor[2];
  };

  [[nodiscard]] __device__ Rows rows(const HiddenTile& tile, int half) const {
    const std::int64_t hidden = call.problem.shape.hidden;
    Rows found;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::int64_t at =
          tile.sample * hidden + min(tile.hidden(half, row), call.problem.shape.hidden - 1);
      found.response[row] = call.scratch.response[at];
      found.factor[row] = call.scratch.activation_factor[at];
    }
    return found;
  }

  __device__ void prefetch(const HiddenTile& tile, int half) const {
    if (!leads_group()) return;
    if (half < last_half) {
      ptx::wait_for_stores_to_read<1>();
    } else {
      ptx::wait_for_stores_to_read();
    }
    const std::uint32_t counter = ptx::shared_address(&shared.loaded[group][half]);
    ptx::arrive_expecting(counter, sizeof(HalfTile));
    ptx::copy_box(shared.staged[group][half].address(), &maps.expanded, tile.corner(half), counter);
  }

  __device__ void finish(const HiddenTile& tile, int half, const Rows& rows, const HalfSums& grad) {
    constexpr int kAhead = 2;
    const HalfTile& staged = shared.staged[group][half];
    ptx::wait_for_phase(ptx::shared_address(&shared.loaded[group][half]), phases >> half);
    phases ^= 1 << half;
    last_half = half;
    std::uint32_t expanded[kPieceOctets][2];
#pragma unroll
    for (int octet = 0; octet < kAhead; ++octet)
      ptx::load_matrices_transposed(expanded[octet], octet_address(staged, octet));
    float sums[2] = {};
#pragma unroll
    for (int octet = 0; octet < kPieceOctets; ++octet) {
      if (octet + kAhead < kPieceOctets)
        ptx::load_matrices_transposed(expanded[octet + kAhead], octet_address(staged, octet + kAhead));
      std::uint32_t packed[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float2 z = unpack_pair<T>(expanded[octet][row]);
        const auto gradient = [&](int i, float value) {
          return gpu::expanded_gradient(grad[4 * octet + 2 * row + i], activate<T>(value), rows.response[row],
                                        rows.factor[row]);
        };
        const float2 pair{gradient(0, z.x), gradient(1, z.y)};
        sums[row] += pair.x + pair.y;
        packed[row] = pack_pair<T>(pair.x, pair.y);
      }
      ptx::store_matrices_transposed(octet_address(staged, octet), packed[0], packed[1]);
    }
    store_half(staged, maps.grad_expanded, tile.corner(half), group);
    tile.store_sums(call.problem.shape, half, sums, call.scratch.sliced_expand_bias.values);
  }
};

template <class T>
__global__ void __launch_bounds__(Product::Block::kThreads, 1)
    grad_expanded(const __grid_constant__ BackwardCall call, const __grid_constant__ Maps maps) {
  auto& shared = aligned_storage<SharedStorage>();
  if (thread_index() < 4)
    ptx::start_counter(ptx::shared_address(&shared.loaded[thread_index() / 2][thread_index() % 2]), 1);
  Product::run<T>(call.problem.shape, maps.product, shared.product,
                  [&](int group) { return Epilogue<T>{call, maps, shared, group}; });
}

}  // namespace grad_expanded_kernel
}  // namespace

void launch_grad_expanded(const BackwardCall& call, StreamView stream) {
  using namespace grad_expanded_kernel;
  const BackwardProblem& problem = call.problem;
  const auto hidden = [&](const void* data) {
    return map_by_sample(problem, data, problem.shape.hidden, kPieceTokens);
  };
  const Maps maps{Product::maps(problem, call.scratch.project_weight_t, call.scratch.grad_branch.data),
                  hidden(problem.expanded), hidden(call.scratch.grad_expanded.data)};
  with_half(problem.dtype, [&]<class T>(T) {
    launch<grad_expanded<T>>(
        Product::launch<SharedStorage>("grad_expanded", problem.shape, call.multiprocessors, stream), call,
        maps);
  });
}

}  // namespace nearlight::convnext::wgmma
