// The whole pass in one cooperative kernel, for inputs that fit on chip. A block has 64 hidden channels of up
// to 256 tokens, and keeps what it knows of dZ in registers until q is known. Blocks wait for each other
// three times: for s, for the parts of e, and for du. The sums over tokens, P and Q, run during those waits.

#include <cooperative_groups.h>

#include "cuda/launch.cuh"
#include "cuda/ptx/counter.cuh"
#include "cuda/ptx/l2.cuh"
#include "ops/convnext/hopper/short_steps.cuh"

namespace nearlight::convnext::hopper {
namespace {
namespace short_kernel {

constexpr int kTeam = kShortThreads / 2;
static_assert(kTeam == WeightSum::kThreads && kTeam == kQuadThreads);

/// The block's share of an array.
__device__ void prefetch_share(const void* data, int floats) {
  const int share = floats / kShortBlocks;
  ptx::prefetch_floats(static_cast<const float*>(data) + block_index() * share, share);
}

/// The block's share of what `norm_bias` and `grn_bias` read.
__device__ void prefetch_biases(const BackwardProblem& problem) {
  const FirstToken& token = problem.first_token;
  const int channel = block_index();
  const int hidden = channel * (kHidden / kChannels);
  if (problem.parameters.norm_bias != nullptr) {
    ptx::prefetch_to_l2(problem.parameters.norm_bias + channel);
  } else {
    ptx::prefetch_to_l2(token.affine + channel * token.affine_stride);
  }
  if (problem.parameters.grn_bias != nullptr) {
    ptx::prefetch_to_l2(problem.parameters.grn_bias + hidden);
  } else {
    ptx::prefetch_to_l2(token.responded + hidden);
    ptx::prefetch_to_l2(token.scaled + hidden);
    ptx::prefetch_to_l2(token.activated + hidden);
  }
}

/// What later steps read, so that only the first one waits for DRAM.
__device__ void prefetch_the_rest(const BackwardProblem& problem) {
  if (thread_index() != kShortThreads - 1) return;
  const int tokens = problem.shape.tokens();
  prefetch_share(problem.normalized.data, tokens * kChannels);
  prefetch_share(problem.x.data, tokens * kChannels);
  ptx::prefetch_to_l2(problem.parameters.dwconv_weight + block_index() * kFilterTaps);
  ptx::prefetch_to_l2(problem.parameters.dwconv_weight + (block_index() + 1) * kFilterTaps - 1);
  ptx::prefetch_to_l2(problem.rstd.values + block_index() * tokens / kShortBlocks);
  prefetch_biases(problem);
}

/// A barrier between the same team of several blocks. It serves once, after the grid's barrier.
class Gate {
 public:
  enum : std::uint8_t { kWeights, kFirstWorker };

  __device__ Gate(const Call& call, int number) : counter_(call.scratch.gates + number * kGateSpacing) {}

  __device__ static void close_all(const Call& call) {
    if (block_index() == 0 && thread_index() < kFirstWorker + call.plan.workers)
      *Gate(call, thread_index()).counter_ = 0;
  }

  /// A barrier must have shown the team's first thread what the gate passes on.
  __device__ void arrive() const {
    if (thread_index() % kTeam == 0) ptx::count_and_release(counter_);
  }

  __device__ void wait_for(int blocks) const {
    while (thread_index() % kTeam == 0 && ptx::read_and_acquire(counter_) < static_cast<unsigned>(blocks)) {
    }
    meet_team();
  }

  __device__ static void meet_team() { ptx::meet(kInImageTeam + thread_index() / kTeam, kTeam); }

 private:
  unsigned* counter_;
};

/// Brings W2 and dy into their panels, and starts Z.
__device__ void load_first_operands(const ShortBlock& block) {
  block.start_project_weight();
  block.start_grad_y();
  block.start_expanded();
  ptx::wait_for_copies<kShortTiles + 1>();
  block.split_project_weight();
#pragma unroll 1
  for (int tile = 0; tile < block.tiles(); ++tile) {
    ptx::wait_for_copies<kShortTiles>();
    ptx::commit_copies();  // an empty group, so that the same wait serves the next tile
    block.split_grad_y(tile);
  }
  ptx::publish_operands();
}

/// From the sent parts of e to du, and Q.
__device__ void make_grad_conv(const ShortBlock& block) {
  const Call& call = block.call;
  const Gate slices(call, Gate::kFirstWorker + ShortBlock::worker());
  // Products starve loads, so a long Q runs after du.
  const bool needs_both_teams = block.tiles() > 2;
  const auto sum_expand_weight = [&] {
    sum_over_tokens(block, call.scratch.expand_weight, {1, 1});
    Gate::meet_team();
    Gate(call, Gate::kWeights).arrive();
  };
  if (block.in_weight_team()) {
    ptx::arrive(kPartsSent, kShortThreads);
    ptx::wait_for_copies<0>();
    block.split_normalized();
    ptx::publish_operands();
    ptx::meet(kOperandsReady, kShortThreads);
    if (block.warpgroup == 2) store_expand_bias(block);
    if (!needs_both_teams) return sum_expand_weight();
  } else {
    ptx::arrive(kOperandsReady, kShortThreads);
    ptx::meet(kPartsSent, kShortThreads);
    slices.arrive();
  }
  const NormStep step(block);
  slices.wait_for(kShortSlices);
  step.run();
  if (block.in_weight_team()) sum_expand_weight();
}

__device__ void complete_depthwise(const ShortBlock& block) {
  const Call& call = block.call;
  auto& [grad_conv, quads] = block.memory.depthwise;
  quads.load_filter(call.problem);
  Quad next(call, thread_index());
  await_quads(call, grad_conv);
  float sums[kDepthwiseSums] = {};
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  Gate::meet_team();
#pragma unroll 1
  for (int quad = thread_index(); quad < call.plan.quads; quad += kTeam) {
    Quad own = next;
    next = Quad(call, quad + kTeam);
    own.run(call, quads, grad_conv + quad, sums);
  }
  const float sum = add_up_quad_sums(sums, quads, kInImageTeam);
  if (thread_index() < kDepthwiseSums) store_depthwise_sum(call, thread_index(), sum);
}

__device__ void complete_weights(const ShortBlock& block) {
  const Call& call = block.call;
  // These parts came through the grid's barrier.
  if (warp_index() == kShortThreads / kWarpSize - 1) sum_biases(call);
  if (warp_index() == kShortThreads / kWarpSize - 2) sum_grn_weight(call);
  const WeightSum weight_sum(call, thread_index() - kTeam);
  Gate(call, Gate::kWeights).wait_for(call.plan.workers * kShortSlices);
  weight_sum.run(block.memory.warp_sums, kInWeightTeam);
}

/// Pass 1, and pass 2 until the block's parts of e are sent.
__device__ void run_hidden_channels(const ShortBlock& block, const cooperative_groups::grid_group& grid) {
  const Call& call = block.call;
  const bool has_tile = block.own_tokens() > 0;
  const Response response =
      Response::load(call.problem, block.sample, ShortBlock::channel(), [&] { load_first_operands(block); });
  __syncthreads();
  Gate::close_all(call);
  mark_quads_missing(call, kShortThreads);
  HiddenTile tile(block);
  if (has_tile) tile.activate(response);
  prefetch_the_rest(call.problem);
  __syncthreads();
  if (block.warpgroup == 0) publish_s(block, response);
  if (block.warpgroup == 1) block.start_expand_weight();
  if (block.warpgroup == 2) store_project_bias(block, response.scale);
  // Both halves of the grid's barrier are barriers of the block too. Warpgroup 0 does the waiting.
  using Arrival = cooperative_groups::grid_group::arrival_token;
  const Arrival arrival = grid.barrier_arrive();
  if (block.warpgroup == 1) block.split_expand_weight();
  if (block.in_weight_team())
    sum_over_tokens(block, call.scratch.project_weight, {response.gain(0), response.gain(1)});
  grid.barrier_wait(Arrival{arrival});

  if (has_tile) {
    float factors[2];
    response.find_factors<4>(call, block.sample, ShortBlock::channel(), factors);
    tile.differentiate(response, factors);
  }
  if (block.in_weight_team()) block.start_normalized();
  if (has_tile) send_grad_normalized(block);
}

__global__ void __launch_bounds__(kShortThreads, 1) short_backward(const __grid_constant__ Call call) {
  // Known bounds spare every index its sign.
  const unsigned thread = threadIdx.x;
  const unsigned number = blockIdx.x;
  __builtin_assume(thread < kShortThreads && number < kShortBlocks);
  extern __shared__ __align__(1024) std::byte short_shared[];
  const ShortBlock block(call, *reinterpret_cast<ShortMemory*>(short_shared));
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const ParameterPointers<const float>& parameters = call.problem.parameters;
  if (thread_index() == kTeam) {
    prefetch_share(parameters.expand_weight, kHidden * kChannels);
    ptx::prefetch_to_l2(parameters.norm_weight + block_index());
  }
  if (block.tokens > 0) {
    run_hidden_channels(block, grid);
    make_grad_conv(block);
  } else {
    prefetch_the_rest(call.problem);
    mark_quads_missing(call, kShortThreads);
    grid.sync();
  }
  if (!call.plan.has_quads()) return;
  if (block.in_weight_team()) {
    complete_weights(block);
  } else {
    complete_depthwise(block);
  }
}

Launch launch_of(StreamView stream) {
  return {"short_backward", stream, kShortBlocks, kShortThreads, sizeof(ShortMemory), Start::all_at_once};
}

}  // namespace short_kernel
}  // namespace

bool holds_short_backward(StreamView stream) {
  using namespace short_kernel;
  const Launch how = launch_of(stream);
  configure_kernel<short_backward>(how);
  // Only the query for clusters heeds the stream's share of the GPU.
  cudaLaunchConfig_t config = config_of(how);
  cudaLaunchAttribute alone{};
  alone.id = cudaLaunchAttributeClusterDimension;
  alone.val.clusterDim = {1, 1, 1};
  config.attrs = &alone;
  config.numAttrs = 1;
  int blocks = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&blocks, short_backward, &config), how.name);
  return blocks >= kShortBlocks;
}

void launch_short_backward(const Call& call, StreamView stream) {
  launch<short_kernel::short_backward>(short_kernel::launch_of(stream), call);
}

}  // namespace nearlight::convnext::hopper
