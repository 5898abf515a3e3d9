// Z = x̂ Vᵀ + b with the folded layer, A = gelu(Z), and parts of Σ A². Each is stored only if a later kernel
// reads it.

#include "ops/convnext/wgmma/hidden_tiles.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace expand_kernel {

using Product = HiddenProduct<4>;

struct Maps {
  Product::Maps product;
  CUtensorMap expanded;
  CUtensorMap activated;
};

struct SharedStorage {
  HalfTile staged[2];
  Product::Storage product;
};

template <class T>
struct Epilogue {
  const ForwardCall& call;
  const Maps& maps;
  HalfTile& staged;
  int group;

  struct Rows {
    float bias[2];
  };

  [[nodiscard]] __device__ Rows rows(const HiddenTile& tile, int half) const {
    const auto bias = [&](int row) {
      return call.scratch.expand.bias[min(tile.hidden(half, row), call.problem.shape.hidden - 1)];
    };
    return {{bias(0), bias(1)}};
  }

  __device__ void prefetch(const HiddenTile& /*tile*/, int /*half*/) const {}

  __device__ void store(const HalfSums& values, const CUtensorMap& map, int3 corner) const {
    if (leads_group()) ptx::wait_for_stores_to_read();
    meet_group(group);
#pragma unroll
    for (int octet = 0; octet < kPieceOctets; ++octet) {
      const float* four = values + 4 * octet;
      ptx::store_matrices_transposed(octet_address(staged, octet), pack_pair<T>(four[0], four[1]),
                                     pack_pair<T>(four[2], four[3]));
    }
    store_half(staged, map, corner, group);
  }

  __device__ void finish(const HiddenTile& tile, int half, const Rows& rows, HalfSums& values) const {
    const ForwardProblem& problem = call.problem;
#pragma unroll
    for (int i = 0; i < kPieceTokens / 2; ++i) values[i] += rows.bias[i / 2 % 2];
    // Beyond the sample Z is zero, and so is A. Mostly that is within the last octet.
    const int tokens = problem.shape.sample_tokens() - tile.first_token;
    const auto clear = [&](int first_octet, int end_octet) {
#pragma unroll
      for (int i = 4 * first_octet; i < 4 * end_octet; ++i) {
        if (i / 4 * 8 + i % 2 >= tokens - lane_index() % 4 * 2) values[i] = 0;
      }
    };
    clear(kPieceOctets - 1, kPieceOctets);
    if (tokens < kPieceTokens - 8) {
      clear(0, kPieceOctets - 1);
      ptx::pin(values);  // so that it stays a branch
    }
    if (problem.expanded != nullptr) store(values, maps.expanded, tile.corner(half));
    if (!problem.parameters.has_grn() && !call.stores_activated) return;

    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < kPieceTokens / 2; ++i) {
      values[i] = activate<T>(values[i]).value;
      squares[i % 4] = fmaf(values[i], values[i], squares[i % 4]);
    }
    if (call.stores_activated) store(values, maps.activated, tile.corner(half));
    tile.store_sums(problem.shape, half, {squares[0] + squares[1], squares[2] + squares[3]},
                    call.scratch.square_parts);
  }
};

template <class T>
__global__ void __launch_bounds__(Product::Block::kThreads, 1)
    expand(const __grid_constant__ ForwardCall call, const __grid_constant__ Maps maps) {
  auto& shared = aligned_storage<SharedStorage>();
  Product::run<T>(call.problem.shape, maps.product, shared.product,
                  [&](int group) { return Epilogue<T>{call, maps, shared.staged[group], group}; });
}

}  // namespace expand_kernel
}  // namespace

void launch_expand(const ForwardCall& call, StreamView stream) {
  using namespace expand_kernel;
  const ForwardProblem& problem = call.problem;
  const auto result = [&](const void* data) {
    return data == nullptr ? CUtensorMap{} : map_by_sample(problem, data, problem.shape.hidden, kPieceTokens);
  };
  const Maps maps{Product::maps(problem, call.scratch.expand.weight, call.scratch.normalized),
                  result(problem.expanded), result(call.activated)};
  with_half(problem.dtype, [&]<class T>(T) {
    launch<expand<T>>(Product::launch<SharedStorage>("expand", problem.shape, call.multiprocessors, stream),
                      call, maps);
  });
}

}  // namespace nearlight::convnext::wgmma
