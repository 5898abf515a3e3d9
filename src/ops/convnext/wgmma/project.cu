// y = x + scale · ((A·κ) W2ᵀ + b2) for a wide block. The operand passes through registers, where it gets GELU
// unless `expand` stored A, and κ as A + A·(κ − 1) in one packed multiply-add.

#include "ops/convnext/portable/response.cuh"
#include "ops/convnext/wgmma/wide_tiles.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace project_kernels {

using Block = Roles<2>;
constexpr int kResponseThreads = 512;

// A block takes a sample.
template <class T>
__global__ void __launch_bounds__(kResponseThreads)
    response_offsets(const __grid_constant__ ForwardCall call) {
  const int hidden = call.problem.shape.hidden;
  const int padded = round_up(hidden, kPanelColumns);
  T* offsets = static_cast<T*>(call.response_offsets) + static_cast<std::int64_t>(block_index()) * padded;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const auto store = [&](int k, const Octet& response) {
#pragma unroll
    for (int i = 0; i < Octet::kSize; i += 2)
      *reinterpret_cast<std::uint32_t*>(offsets + offset_place(k + i)) =
          pack_pair<T>(response[i] - 1, response[i + 1] - 1);
  };
  gpu::respond_to_squares<kResponseThreads>(call, block_index(), store);
  if (const int k = hidden + thread_index() * Octet::kSize; k < padded) store(k, Octet::ones());
}

template <int Columns>
struct Stage {
  Panel<kWideTokens> tokens;
  Panel<Columns> weights;
  uint4 offsets[2][4][2];  // [the tile's first or second sample][lane % 4][two steps]
};

template <int Columns>
struct SharedStorage {
  Panel<kWarpRows> staging[Block::kWarps];
  Stages<Stage<Columns>, kWideStages<Columns>> ring;
};

template <class T, int Columns>
__device__ void feed(const ForwardCall& call, const WideTiles& tiles, SharedStorage<Columns>& shared) {
  const Shape& shape = call.problem.shape;
  const std::int64_t padded = round_up(shape.hidden, kPanelColumns);
  tiles.feed<Columns>(shape, shared.ring, 2 * kRowBytes,
                      [&](Stage<Columns>& stage, int first_sample, int k, std::uint32_t counter) {
                        for (int i = 0; i < 2; ++i) {
                          const int sample = min(first_sample + i, shape.batch - 1);
                          ptx::copy_run(ptx::shared_address(stage.offsets[i]),
                                        static_cast<const T*>(call.response_offsets) + sample * padded + k,
                                        kRowBytes, counter);
                        }
                      });
}

// `samples` tells for each of the thread's two rows which of the tile's samples it is in.
template <class T, bool Activates, int Columns>
__device__ void multiply_stage(float (&sums)[Columns / 2], const Stage<Columns>& stage, int group,
                               const int (&samples)[2]) {
  Step operands[kPanelSteps];
  uint4 offsets[2][2];
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    stage.tokens.template load<kAlong>(operands[step], step, group * kProductRows);
    offsets[step % 2][step / 2] = stage.offsets[samples[step % 2]][lane_index() % 4][step / 2];
  }
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint32_t& pair = operands[step][i];
      if constexpr (Activates) {
        const float2 z = unpack_pair<T>(pair);
        pair = pack_pair<T>(activate<T>(z.x).value, activate<T>(z.y).value);
      }
      const uint4& four = offsets[i % 2][step / 2];
      const std::uint32_t words[] = {four.x, four.y, four.z, four.w};
      pair = ptx::multiply_add_pairs<T>(pair, words[step % 2 * 2 + i / 2], pair);
    }
    start_step<T, kAlong>(sums, operands[step], stage.weights.template operand<kAlong>(step));
  }
  ptx::wait_for_products<0>(sums);
}

template <class T, int Columns, bool Activates>
__global__ void __launch_bounds__(Block::kThreads, 1)
    project(const __grid_constant__ ForwardCall call, const __grid_constant__ WideTiles tiles) {
  auto& shared = aligned_storage<SharedStorage<Columns>>();
  const Shape& shape = call.problem.shape;
  if (thread_index() == 0) shared.ring.start(Block::kWarps);
  Block::begin();
  Block::run([&] { feed<T>(call, tiles, shared); },
             [&](int group) {
               Ring ring(shared.ring);
               tiles.for_each<Columns>([&](int first_token, int first_channel) {
                 const TokenRows place{first_token + group * kProductRows, shape.tokens(), first_channel,
                                       shape.channels};
                 const int row = first_token % shape.sample_tokens() + group * kProductRows + product_row();
                 const int samples[] = {row < shape.sample_tokens() ? 0 : 1,
                                        row + 8 < shape.sample_tokens() ? 0 : 1};
                 prefetch_residual(call, place, Columns);
                 float sums[Columns / 2] = {};
#pragma unroll 1
                 for (int k = 0; k < shape.hidden; k += kPanelColumns, ring.advance()) {
                   multiply_stage<T, Activates>(sums, ring.wait(), group, samples);
                   ring.release();
                 }
                 store_output(call, WarpRows<T, Columns>::of(sums, shared.staging[warp_index()]), place);
               });
             });
}

}  // namespace project_kernels
}  // namespace

void launch_project(const ForwardCall& call, StreamView stream) {
  using namespace project_kernels;
  const WideTiles tiles =
      WideTiles::of(call.problem, call.stores_activated ? call.activated : call.scratch.expanded,
                    call.scratch.project.weight, false);
  with_tile<192, 256>(call.problem, [&]<class T, int Columns>(T, std::integral_constant<int, Columns>) {
    launch<response_offsets<T>>({"response_offsets", stream, call.problem.shape.batch, kResponseThreads},
                                call);
    const Launch how = tiles.launch<SharedStorage<Columns>>("project", call.multiprocessors, stream);
    if (call.stores_activated) {
      launch<project<T, Columns, false>>(how, call, tiles);
    } else {
      launch<project<T, Columns, true>>(how, call, tiles);
    }
  });
}

}  // namespace nearlight::convnext::wgmma
