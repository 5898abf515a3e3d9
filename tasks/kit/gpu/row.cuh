// The row skeleton. A team copies a row to shared memory once, and then makes any number of passes over it.
// Each warp has one stretch of the row, and each thread reads only the packs that it copied.
#pragma once

#include "kit/gpu/grid.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

namespace nearlight::kit {

struct RowPlan {
  int rows;
  int columns;
  int threads;  // of one block, that share a row
  int blocks;   // that share a row
  int turns;    // the most packs of a thread
  bool keeps;   // or else the row is too long, and every pass reads global memory
};

template <typename T, int Width>
struct Kept {
  const T* row;
  const Stored<T, Width>* slots;
  T filler;
  bool is_kept;

  [[nodiscard]] __device__ Stored<T, Width> fetch(const Place<Width>& at) const {
    return is_kept ? kit::fetch<Width>(reinterpret_cast<const T*>(slots + at.slot)) : at.fetch(row, filler);
  }
  __device__ auto operator()(const Place<Width>& at) const { return widened(fetch(at)); }
};

template <int Width>
class Row : public Team {
 public:
  __device__ Row(const RowPlan& plan, int number)
      : Team(plan.threads, plan.blocks),
        index(number),
        start_(Index{number} * plan.columns),
        slots_(plan.turns * static_cast<int>(blockDim.x)),
        keeps_(plan.keeps) {
    cover(0, plan.columns, plan.turns);
  }

  int index;

  /// From now on, the row is only these columns. What was kept no longer fits its places.
  __device__ void narrow_to(int begin, int end) { cover(begin, end, 0); }

  /// This row of a tensor that consists of such rows.
  template <typename T, int Rank>
  [[nodiscard]] __device__ T* of(const Array<T, Rank>& array) const {
    return array.data + start_;
  }

  /// Starts the copy. A pack holds `filler` where it reaches beyond the row.
  template <typename T>
  __device__ Kept<T, Width> keep(const T* row, std::type_identity_t<T> filler = {}) {
    auto* const slots = reinterpret_cast<Stored<T, Width>*>(ptx::dynamic_shared() + kept_bytes_);
    kept_bytes_ += slots_ * Stored<T, Width>::kBytes;
    if (keeps_) visit([&](const Place<Width>& at) { at.copy(slots + at.slot, row, filler); });
    return {row, slots, filler, keeps_};
  }

  [[nodiscard]] __device__ int turns() const { return turns_; }

  [[nodiscard]] __device__ Place<Width> place(int turn) const {
    return {first_ + (((turn * lanes.size) + lanes.lane) * Width), begin_, end_,
            static_cast<int>((turn * blockDim.x) + threadIdx.x)};
  }

  /// Whether a column is in this warp's stretch.
  [[nodiscard]] __device__ bool owns(int column) const {
    return column >= first_ && column < first_ + stretch();
  }

  /// How many warps have a stretch that ends within the row.
  [[nodiscard]] __device__ int full_warps() const {
    return (end_ - first_ + (warp() * stretch())) / stretch();
  }

  /// `body(place)` for this thread's packs.
  template <typename Body>
  __device__ void each(Body body) const {
    ptx::wait_for_copies();
    visit(body);
  }

  /// The same, with all lanes in every turn. What is kept for a place beyond the row is rubbish.
  template <typename Body>
  __device__ void each_in_step(Body body) const {
    ptx::wait_for_copies();
#pragma unroll 1
    for (int turn = 0; turn < turns_; ++turn) body(place(turn));
  }

  /// The total of `term(place)` over this thread's packs.
  template <typename Term>
  __device__ auto own(Term term) const {
    decltype(term(place(0))) value{};
    each([&](const Place<Width>& at) { value = joined(value, term(at)); });
    return value;
  }

  /// The total of `term(place)` over the row, in every thread.
  template <typename Term>
  __device__ auto reduce(Term term) {
    return total(own(term));
  }

  /// `emit(place, totals)` gets the running totals of the packs `terms(place)`, each with its own element.
  template <typename Terms, typename Emit>
  __device__ void scan(Terms terms, Emit emit) {
    const auto mine = own([&](const Place<Width>& at) {
      return fold(at.masked(terms(at)), [](auto a, auto b) { return joined(a, b); });
    });
    auto carried = over_warps(lanes.total(mine)).before;
    each_in_step([&](const Place<Width>& at) {
      auto totals = at.masked(terms(at));
#pragma unroll
      for (int next = 1; next < Width; ++next) totals[next] = joined(totals[next - 1], totals[next]);
      const auto prefix = lanes.prefix(totals[Width - 1]);
      const auto before = joined(carried, prefix.before);
      emit(at, map([&](auto one) { return joined(before, one); }, totals));
      carried = joined(carried, prefix.total);
    });
  }

 private:
  [[nodiscard]] __device__ int stretch() const { return turns_ * lanes.size * Width; }

  // Packs are aligned in memory, so the first may start before the row.
  __device__ void cover(int begin, int end, int turns) {
    const int origin = begin - static_cast<int>((start_ + begin) & (Width - 1));
    begin_ = begin;
    end_ = end;
    turns_ = turns;
    if (turns == 0 && end > begin) turns_ = ceil_div(end - origin, size() * Width);
    first_ = origin + (warp() * stretch());
  }

  template <typename Body>
  __device__ void visit(Body body) const {
    const int stop = min(end_, first_ + stretch());
#pragma unroll 1
    for (Place<Width> at = place(0); at.column < stop;
         at.column += lanes.size * Width, at.slot += static_cast<int>(blockDim.x)) {
      body(at);
    }
  }

  Index start_;
  int slots_;
  bool keeps_;
  int kept_bytes_ = 0;
  int begin_ = 0;
  int end_ = 0;
  int turns_ = 0;
  int first_ = 0;
};

/// How a long row is dealt out.
struct RowShares {
  int bytes_of_thread;
  int threads_of_block;  ///< in a cluster. A row that needs up to twice as many has one block.
};

inline constexpr RowShares kUsualRows{192, 256};
/// For a body with many totals, or much work between them.
inline constexpr RowShares kBusyRows{256, 128};

namespace detail {

inline constexpr int kThreadsToFillMultiprocessor = 256;
inline constexpr int kUsualCluster = 8;
inline constexpr int kPackedRowThreads = 128;  // of a block that holds several rows
inline constexpr int kMostRowThreads = 512;

template <int Width, typename Body>
__global__ void __launch_bounds__(kMostRowThreads, 2) rows_kernel(RowPlan plan, Body body) {
  const unsigned number = plan.threads > kLanes
                              ? blockIdx.x >> (__ffs(plan.blocks) - 1)
                              : ((blockIdx.x * blockDim.x) + threadIdx.x) >> (__ffs(plan.threads) - 1);
  if (number >= static_cast<unsigned>(plan.rows)) return;
  Row<Width> row(plan, static_cast<int>(number));
  body(row);
}

// As few threads as keep enough bytes in flight, since each pays for every total; more if the rows are few.
inline RowPlan plan_rows(int rows, int columns, int width, int pack_bytes, RowShares shares) {
  const int packs = ceil_div(columns + (columns % width == 0 ? 0 : width - 1), width);
  const Index turns_to_fill_gpu =
      ceil_div(Index{rows} * packs, multiprocessors() * kThreadsToFillMultiprocessor);
  const Index turns = clamped<Index>(turns_to_fill_gpu, 1, ceil_div(shares.bytes_of_thread, pack_bytes));
  const Index wanted = clamped<Index>(ceil_div(Index{packs}, turns), packs < 8 ? packs : 8, INT32_MAX);
  RowPlan plan{rows, columns, power_of_two_from(wanted), 1, 0, true};
  if (wanted > kLanes) {
    if (const int of_one_block = 2 * shares.threads_of_block; wanted > of_one_block) {
      const int most = wanted > kUsualCluster * of_one_block ? 2 * kUsualCluster : kUsualCluster;
      plan.blocks = clamped(clamped(power_of_two_from(ceil_div(wanted, shares.threads_of_block)), 1, most), 1,
                            largest_cluster());
    }
    const Index threads = round_up(ceil_div(wanted, plan.blocks), kLanes);
    plan.threads = static_cast<int>(clamped<Index>(threads, 2 * kLanes, kMostRowThreads));
  }
  plan.turns = ceil_div(packs, plan.threads * plan.blocks);
  return plan;
}

}  // namespace detail

/// `body(row)` in every thread of each row's team. `kept_bytes` is what it keeps of one column.
template <int Width, typename Body>
void for_rows(const Call& call, Index rows, Index columns, int kept_bytes, Body body,
              RowShares shares = kUsualRows) {
  constexpr int kBytesOfBoards = 8192;
  count_as_int(2 * columns);
  RowPlan plan = detail::plan_rows(count_as_int(rows), static_cast<int>(columns), Width,
                                   Width * (kept_bytes > 0 ? kept_bytes : 2), shares);
  const int threads = plan.threads > kLanes ? plan.threads : detail::kPackedRowThreads;
  const Index bytes = Index{plan.turns} * threads * Width * kept_bytes;
  plan.keeps = bytes + kBytesOfBoards <= most_shared_bytes();
  const Grid grid{ceil_div(rows * plan.threads, threads) * plan.blocks, threads,
                  plan.keeps ? static_cast<int>(bytes) : 0, plan.blocks};
  launch_grid(call, grid, detail::rows_kernel<Width, Body>, plan, body);
}

}  // namespace nearlight::kit
