// S = Σ_b (A_b·κ_b)ᵀ G_b for a tile of 128 hidden channels, with GELU in the prologue. A wide block loads Z,
// and a narrow one computes it again from x̂.
//
// There are no registers for each sample's own product. So after each slice of a sample a thread takes
// D[k] = Σ_c W2[c, k] S[k, c], and the slice's part of s is the growth of D over κ. That loses what is small
// beside the sum so far, so a block takes its slices from the smallest to the largest.

#include "cuda/ptx/thread.cuh"
#include "ops/convnext/wgmma/common.cuh"

namespace nearlight::convnext::wgmma {
namespace {
namespace project_weight_gradient_kernel {

using Block = Roles<2>;
using Chunk = Panel<kGroupTokens>;

struct Maps {
  CUtensorMap source;  // Z or x̂
  CUtensorMap grad_branch;
};

template <int Columns>
struct Stage {
  static constexpr bool kIsNarrow = Columns <= kNarrowChannels;
  static constexpr int kPanels = ceil_div(Columns, kPanelColumns);
  static constexpr int kSourcePanels = kIsNarrow ? kPanels : kHiddenTile / kPanelColumns;

  Chunk source[kSourcePanels];
  Chunk grad_branch[kPanels];
};

template <int Columns>
struct SharedStorage {
  // Beside the widest sums, registers hold only half of a thread's W2.
  static constexpr int kWeightVectors = Columns == 256 ? 8 : 0;

  Stages<Stage<Columns>, Columns == 256 ? 4 : Columns == 192 ? 5 : 6> ring;
  union {
    unsigned sizes[kMostSlicesPerSplit];
    uint4 weights[std::max(kWeightVectors, 1)][Block::kWarps * kWarpSize];
  };
  std::uint16_t order[kMostSlicesPerSplit];
};

struct Share {
  int first_hidden;
  int channel_tile;
  int channel_tiles;
  int split;
  int first_slice;
  int slices;

  __device__ Share(const BackwardCall& call, int columns)
      : first_hidden(block_index() % hidden_tiles(call.problem.shape) * kHiddenTile),
        channel_tiles(ceil_div(call.problem.shape.channels, columns)) {
    const int rest = block_index() / hidden_tiles(call.problem.shape);
    channel_tile = rest % channel_tiles;
    split = rest / channel_tiles;
    first_slice = split * call.splits.slices_per_split;
    slices = min(call.splits.slices_per_split,
                 call.problem.shape.batch * call.splits.slices.per_sample - first_slice);
  }
};

// A sample's product grows with its largest |G| and with m. The bits of such a size order it, with NaN last.
template <int Columns>
__device__ void sort_slices(const BackwardCall& call, const Share& share, SharedStorage<Columns>& shared) {
  for (int i = thread_index(); i < share.slices; i += Block::kThreads) {
    const int sample = (share.first_slice + i) / call.splits.slices.per_sample;
    shared.sizes[i] = call.problem.parameters.has_grn()
                          ? __float_as_uint(__uint_as_float(call.scratch.sample_peaks[sample]) *
                                            call.scratch.mean_norm[sample])
                          : 0;
  }
  __syncthreads();
  for (int i = thread_index(); i < share.slices; i += Block::kThreads) {
    int rank = 0;
    for (int j = 0; j < share.slices; ++j)
      rank += shared.sizes[j] < shared.sizes[i] || (shared.sizes[j] == shared.sizes[i] && j < i) ? 1 : 0;
    shared.order[rank] = static_cast<std::uint16_t>(i);
  }
  __syncthreads();
}

template <int Columns>
__device__ void feed(const BackwardCall& call, const Maps& maps, const Share& share,
                     SharedStorage<Columns>& shared) {
  const Shape& shape = call.problem.shape;
  Ring ring(shared.ring);
#pragma unroll 1
  for (int i = 0; i < share.slices; ++i) {
    const SampleSlices::Slice slice = call.splits.slices.at(shape, share.first_slice + shared.order[i]);
#pragma unroll 1
    for (int token = slice.first_token; token < slice.end_token; token += kGroupTokens, ring.advance()) {
      const Stage<Columns>& stage = ring.claim(sizeof(Stage<Columns>));
      const auto corner = [&](int first_column, int panel) {
        return int3{first_column + panel * kPanelColumns, token - slice.sample * shape.sample_tokens(),
                    slice.sample};
      };
#pragma unroll
      for (int panel = 0; panel < Stage<Columns>::kSourcePanels; ++panel) {
        if constexpr (Stage<Columns>::kIsNarrow) {
          ring.load_shared(stage.source[panel].address(), maps.source, corner(0, panel), panel + 1);
        } else {
          ring.load(stage.source[panel].address(), maps.source, corner(share.first_hidden, panel));
        }
      }
#pragma unroll
      for (int panel = 0; panel < Stage<Columns>::kPanels; ++panel) {
        ring.load_shared(stage.grad_branch[panel].address(), maps.grad_branch,
                         corner(share.channel_tile * Columns, panel), panel);
      }
    }
  }
}

// A warpgroup's 64 hidden channels of S. It computes a chunk's GELU while the product of the one before runs.
template <class T, int Columns>
class RunningSum {
  using Storage = SharedStorage<Columns>;
  static constexpr bool kIsNarrow = Stage<Columns>::kIsNarrow;
  static constexpr bool kCanOverflow = std::is_same_v<T, __half>;
  static constexpr int kHeldWeights = Columns / 4 - 4 * Storage::kWeightVectors;

 public:
  __device__ RunningSum(const BackwardCall& call, const Share& share, Storage& shared, int group)
      : call_(call), share_(share), shared_(shared), group_(group) {
    const Shape& shape = call.problem.shape;
    const auto weight = [&](int i) {
      const int c = channel(i / 2);
      const auto* pair = call.scratch.project_weight_t.at(0, clamped_hidden(i % 2), c);
      return c < shape.channels ? *reinterpret_cast<const std::uint32_t*>(pair) : 0;
    };
#pragma unroll
    for (int i = 0; i < kHeldWeights; ++i) {
      weights_[i] = weight(i);
      if constexpr (kIsNarrow) {
        const int k = clamped_hidden(i % 2);
        const int c = channel(i / 2);
        const std::uint16_t* folded = call.scratch.expand_weight_t.at(0, c, k);
        folded_[i / 4][i % 4] =
            c < shape.channels ? folded[0] | static_cast<std::uint32_t>(folded[shape.hidden]) << 16U : 0;
        bias_[i % 2] = call.scratch.folded_expand_bias[k];
      }
    }
#pragma unroll
    for (int i = kHeldWeights; i < Columns / 4; i += 4)
      shared.weights[(i - kHeldWeights) / 4][thread_index()] = {weight(i), weight(i + 1), weight(i + 2),
                                                                weight(i + 3)};
  }

  __device__ void run() {
    Ring ring(shared_.ring);
    Slice slice = slice_at(0);
    std::uint32_t offsets[] = {offsets_of(slice.response[0]), offsets_of(slice.response[1])};
    start_activating(ring.wait());
    finish_activating<0>(ring.stage(), slice.tokens);
#pragma unroll 1
    for (int i = 1; i <= share_.slices; ++i) {
      const Slice next = slice_at(min(i, share_.slices - 1));
#pragma unroll 1
      for (int left = slice.tokens; left > 0; left -= kGroupTokens) {
        const Ring own = ring;
        // The last chunk is activated a second time, which spares a branch.
        if (left > kGroupTokens || i < share_.slices) ring.advance();
        Step operands[kPanelSteps];
#pragma unroll
        for (int j = 0; j < 4 * kPanelSteps; ++j) {
          const std::uint32_t pair = activated_[j / 4][j % 4];
          operands[j / 4][j % 4] = ptx::multiply_add_pairs<T>(pair, offsets[j % 2], pair);
        }
        if constexpr (kIsNarrow) start_activating(ring.wait());
        start_chunk(operands, own.stage(), left);
        finish_activating<1>(kIsNarrow ? ring.stage() : ring.wait(),
                             left > kGroupTokens ? left - kGroupTokens : next.tokens);
        if constexpr (kIsNarrow) {
          // ptxas would wait for the product before GELU, but moves nothing across this branch.
#pragma unroll
          for (int j = 0; j < 4 * kPanelSteps; ++j) ptx::pin(activated_[j / 4][j % 4]);
          static_cast<void>(own.wait());
        }
        ptx::wait_for_products<0>(sums_);
        own.release();
      }
      if (call_.problem.parameters.has_grn()) store_s(slice.index, offsets);
      slice = next;
#pragma unroll
      for (int row = 0; row < 2; ++row) offsets[row] = offsets_of(next.response[row]);
    }
    if (call_.problem.wants_parameters()) store_sum();
  }

 private:
  struct Slice {
    int index;
    int tokens;
    float response[2];
  };

  [[nodiscard]] __device__ int hidden(int row) const {
    return share_.first_hidden + group_ * kProductRows + product_row() + 8 * row;
  }
  [[nodiscard]] __device__ int clamped_hidden(int row) const {
    return min(hidden(row), call_.problem.shape.hidden - 1);
  }
  [[nodiscard]] __device__ int channel(int octet) const {
    return share_.channel_tile * Columns + 8 * octet + lane_index() % 4 * 2;
  }

  [[nodiscard]] __device__ Slice slice_at(int rank) const {
    const int index = share_.first_slice + __shfl_sync(0xffffffffU, shared_.order[rank], 0);
    const SampleSlices::Slice slice = call_.splits.slices.at(call_.problem.shape, index);
    const float* response =
        call_.scratch.response + static_cast<std::int64_t>(slice.sample) * call_.problem.shape.hidden;
    return {index,
            slice.end_token - slice.first_token,
            {response[clamped_hidden(0)], response[clamped_hidden(1)]}};
  }

  // κ − 1, twice. s is divided by κ as rounded, so where that would be zero it is one step more.
  __device__ static std::uint32_t offsets_of(float response) {
    const std::uint32_t pair = pack_pair<T>(response - 1, response - 1);
    return unpack_pair<T>(pair).x == -1 ? pair - 0x00010001U : pair;
  }

  // Beyond the sample G is zero, so skipping those steps only saves time.
  __device__ static bool has_all_steps(int tokens) { return kIsNarrow || tokens > kStepDepth; }

  __device__ void start_chunk(const Step (&operands)[kPanelSteps], const Stage<Columns>& stage, int tokens) {
    const auto start = [&](int steps) {
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < steps; ++step)
        ptx::multiply<T, kDown>(sums_, operands[step], stage.grad_branch[0].template operand<kDown>(step),
                                true);
      ptx::commit_products();
    };
    has_all_steps(tokens) ? start(kPanelSteps) : start(1);
  }

  __device__ void start_activating(const Stage<Columns>& stage) {
    if constexpr (kIsNarrow) {
      start_product<T, kAlong>(expanded_, folded_, [&](int step) {
        return stage.source[step / kPanelSteps].template operand<kAlong>(step % kPanelSteps);
      });
    }
  }

  // `Later` products have started since.
  template <int Later>
  __device__ void finish_activating(const Stage<Columns>& stage, int tokens) {
    if constexpr (kIsNarrow) ptx::wait_for_products<Later>(expanded_);
    const auto activate_steps = [&](int steps) {
#pragma unroll
      for (int step = 0; step < steps && !kIsNarrow; ++step)
        stage.source[group_].template load<kDown>(activated_[step], step);
#pragma unroll
      for (int j = 0; j < 4 * steps; ++j) {
        std::uint32_t& pair = activated_[j / 4][j % 4];
        const float2 z = kIsNarrow
                             ? float2{expanded_[2 * j] + bias_[j % 2], expanded_[2 * j + 1] + bias_[j % 2]}
                             : unpack_pair<T>(pair);
        pair = pack_pair<T>(activate<T>(z.x).value, activate<T>(z.y).value);
      }
    };
    has_all_steps(tokens) ? activate_steps(kPanelSteps) : activate_steps(1);
  }

  __device__ void store_s(std::int64_t slice, const std::uint32_t (&offsets)[2]) {
    float terms[4] = {};
    const auto add = [&](int i, std::uint32_t pair) {
      const float2 weight = unpack_pair<T>(pair);
      terms[i % 4] = fmaf(weight.y, sums_[2 * i + 1], fmaf(weight.x, sums_[2 * i], terms[i % 4]));
    };
#pragma unroll
    for (int i = 0; i < kHeldWeights; ++i) {
      // Or the compiler would unpack them all once, into twice the registers.
      ptx::pin(weights_[i]);
      add(i, weights_[i]);
    }
#pragma unroll
    for (int i = kHeldWeights; i < Columns / 4; i += 4) {
      const uint4 four = shared_.weights[(i - kHeldWeights) / 4][thread_index()];
      add(i, four.x);
      add(i + 1, four.y);
      add(i + 2, four.z);
      add(i + 3, four.w);
    }
    float* part = call_.scratch.s_parts +
                  (slice * share_.channel_tiles + share_.channel_tile) * call_.problem.shape.hidden;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = terms[row] + terms[row + 2];
      const float growth = sum_over_lanes<1, 4>(total - totals_[row]);
      totals_[row] = total;
      if (kCanOverflow && !isfinite(total)) start_anew(row);
      if (lane_index() % 4 == 0 && hidden(row) < call_.problem.shape.hidden)
        part[hidden(row)] = quick_quotient(growth, 1 + unpack_pair<T>(offsets[row]).x);
    }
  }

  // One sample's A·κ may overflow. The gradient of W2 must show that, but the other samples' s must not.
  __device__ void start_anew(int row) {
#pragma unroll
    for (int i = 0; i < Columns / 4; ++i) sums_[i / 2 * 4 + 2 * row + i % 2] = 0;
    totals_[row] = 0;
    overflowed_ |= 1U << row;
  }

  __device__ void store_sum() const {
    const Shape& shape = call_.problem.shape;
    // Or the compiler would keep the addresses of W2's pairs until here.
    const int first = ptx::fresh_thread_index() % 4 * 2 + share_.channel_tile * Columns;
    float* part = call_.scratch.project_weight.values +
                  (static_cast<std::int64_t>(share_.split) * shape.channels + first) * shape.hidden +
                  hidden(0);
#pragma unroll
    for (int octet = 0; octet < Columns / 8; ++octet, part += 8 * shape.hidden) {
      if (first + 8 * octet >= shape.channels) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (hidden(i / 2) < shape.hidden)
          part[i % 2 * shape.hidden + i / 2 * 8] =
              (overflowed_ & 1U << i / 2) != 0 ? NAN : sums_[4 * octet + i];
      }
    }
  }

  const BackwardCall& call_;
  const Share& share_;
  Storage& shared_;
  int group_;
  float sums_[Columns / 2] = {};
  Step activated_[kPanelSteps] = {};
  std::uint32_t weights_[kHeldWeights];  // W2, in pairs that lie as the sums do
  float totals_[2] = {};                 // the lane's part of D
  unsigned overflowed_ = 0;              // a bit for each row

  // For a narrow block.
  Step folded_[kIsNarrow ? Columns / kStepDepth : 1];  // V
  float bias_[2];
  float expanded_[kGroupTokens / 2];
};

template <class T, int Columns>
__global__ void __launch_bounds__(Block::kThreads, 1)
    project_weight_gradient(const __grid_constant__ BackwardCall call, const __grid_constant__ Maps maps) {
  auto& shared = aligned_storage<SharedStorage<Columns>>();
  const Share share(call, Columns);
  if (thread_index() == 0) shared.ring.start(Block::kWarps);
  Block::begin();
  sort_slices(call, share, shared);
  Block::run([&] { feed(call, maps, share, shared); },
             [&](int group) { RunningSum<T, Columns>(call, share, shared, group).run(); });
}

}  // namespace project_weight_gradient_kernel
}  // namespace

void launch_project_weight_gradient(const BackwardCall& call, StreamView stream) {
  using namespace project_weight_gradient_kernel;
  const BackwardProblem& problem = call.problem;
  const Shape& shape = problem.shape;
  const auto map = [&](const void* data, int columns) {
    return map_by_sample(problem, data, columns, kGroupTokens);
  };
  const Maps maps{is_narrow(shape) ? map(call.scratch.normalized.data, shape.channels)
                                   : map(problem.expanded, shape.hidden),
                  map(call.scratch.grad_branch.data, shape.channels)};
  const int blocks = hidden_tiles(shape) * channel_tiles_of(shape) * call.splits.count;
  with_tile<64, 96, 128, 192, 256>(
      problem, [&]<class T, int Columns>(T, std::integral_constant<int, Columns>) {
        launch<project_weight_gradient<T, Columns>>(
            Block::launch<SharedStorage<Columns>>("project_weight_gradient", stream, blocks,
                                                  hidden_cluster(shape)),
            call, maps);
      });
}

}  // namespace nearlight::convnext::wgmma
