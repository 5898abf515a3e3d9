// Householder QR of B, whose rows are shared out among a crew, with one meeting a step.
//
// Step k takes x, a column from row k down, with u = x / ‖x‖ and u's first entry φ·t, |φ| = 1. Its reflector
// is I − y yᴴ / (1 + t) with y = u + φ e. One pass over a block's rows applies the last reflector and sums xᴴ
// times every column. For a column that waits, that sum gives R's entry and the next change. For one that has
// been x, it gives the two reflectors' coupling, with which Q is later formed in one product.
//
// A core that is to be rotated is pivoted. A column's norm less its entry of R names the next x. The next
// pass has the true norms, and is repeated if cancellation has spoilt that choice. All blocks add the same
// numbers in the same order, so they choose alike.
//
// The passes over a very tall B would all go to global memory. So they visit only a window of columns, whose
// reflectors the other columns then get all at once.

#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace reflect_kernel {

constexpr int kThreads = kLargestRank;
constexpr int kWarps = kThreads / cuda::kWarpSize;
constexpr int kColumnMask = kLargestRank - 1;
constexpr int kNoStep = kLargestRank;

/// Over a column's rows below the step's.
template <class T>
struct alignas(2 * sizeof(T)) Sums {
  T dot;
  Real<T> squares;

  __device__ void operator+=(const Sums& more) {
    dot = dot + more.dot;
    squares += more.squares;
  }
};

template <class T>
struct SharedStorage {
  Sums<T> parts[kThreads];
  T heads[kLargestRank];    // the step's row
  T factors[kLargestRank];  // of the last x, which each column has yet to lose
  T diagonal[kLargestRank];
  Real<T> inverse_norms[kLargestRank];
  int columns[kLargestRank];  // of the steps
  int keys[2][kWarps];
  T x_head;
  Real<T> x_squares;
  T turns[kWindowColumns];  // of the window's steps
  Real<T> weights[kWindowColumns];
};

template <class T>
class Reflector {
  using R = Real<T>;
  static_assert(sizeof(SharedStorage<T>) <= reflecting_bytes(sizeof(T)));

 public:
  __device__ Reflector(const Crew<T>& crew, std::size_t panel_bytes)
      : crew_(crew),
        meeting_(&crew.progress().reflecting_arrivals, crew.members),
        most_rows_(ceil_div(crew.height, crew.members)),
        first_row_(min(crew.member * most_rows_, crew.height)),
        rows_(min(most_rows_, crew.height - first_row_)),
        pivots_(crew.is_rotated(crew.call.method)) {
    const bool is_shared = sizeof(T) * most_rows_ * crew.stride() <= panel_bytes;
    panel_ = is_shared
                 ? reinterpret_cast<T*>(&cuda::shared_storage<std::byte>() + reflecting_bytes(sizeof(T)))
                 : crew.at(crew.area.basis) + std::int64_t{first_row_} * crew.stride();
  }

  __device__ void run() {
    const Scaling<R> scaling = load();
#pragma unroll 1
    for (int first = 0; first < crew_.rank; first += width_) {
      width_ = crew_.has_windows() ? min(kWindowColumns, crew_.rank - first) : crew_.rank;
      reflect_window(first, scaling);
      if (crew_.has_windows()) reflect_others(first, scaling);
    }
    if (has_vectors(crew_.call.method)) store_reflectors();
  }

 private:
  __device__ void reflect_window(int first, Scaling<R> scaling) {
    lanes_ = kThreads / width_;
    lane_ = cuda::thread_index() / width_;
    column_ = first + cuda::thread_index() % width_;
    step_ = kNoStep;
    int last = -1;  // the column whose reflector is yet to be applied
    int x = first;
#pragma unroll 1
    for (int k = first; k < first + width_;) {
      const Sums<T> sums = over_crew(pass(k, x, last));
      const T head = owns_column() ? heads()[column_] : T{};
      ++passes_;
      if (owns_column() && column_ == x) {
        shared_.x_head = head;
        shared_.x_squares = add_square(sums.squares, head);
      }
      const int longest = longest_column(0, add_square(sums.squares, head));
      constexpr int kTwiceAsLong = 2 << Range<R>::kFractionBits;
      if (pivots_ && longest > small::magnitude_bits(shared_.x_squares) + kTwiceAsLong) {
        x = kColumnMask - (longest & kColumnMask);
        last = -1;
        continue;
      }
      const T entry = eliminate(k, x, sums.dot, head, scaling);
      const int next = longest_column(1, fmax(add_square(sums.squares, head) - square(entry), R{0}));
      last = x;
      ++k;
      x = pivots_ ? kColumnMask - (next & kColumnMask) : k;
    }
  }

  [[nodiscard]] __device__ T* row(int own_row) const {
    return panel_ + std::int64_t{own_row} * crew_.stride();
  }

  /// The first of the threads that share a column keeps its state.
  [[nodiscard]] __device__ bool owns_column() const { return lane_ == 0; }

  // A block may be a pass ahead of another, so passes take turns in two places.
  [[nodiscard]] __device__ Sums<T>* exchanged_sums() const {
    return crew_.template at<Sums<T>>(crew_.area.exchange) + passes_ % 2 * crew_.members * crew_.rank;
  }
  [[nodiscard]] __device__ T* heads() const {
    return crew_.members == 1
               ? shared_.heads
               : crew_.at(crew_.area.exchange) + (4 * crew_.members + passes_ % 2) * crew_.rank;
  }

  __device__ Scaling<R> load() {
    const bool is_turned = crew_.is_turned;
    int largest = 0;
    move_entries(
        block_walk(rows_, crew_.rank, small::is_column_major(crew_.matrix.a) != is_turned),
        [&](int own_row, int column) {
          const int at = first_row_ + own_row;
          return conjugate(crew_.input(is_turned ? column : at, is_turned ? at : column), is_turned);
        },
        [&](int own_row, int column, T entry) {
          largest = max(largest, small::magnitude_bits(entry));
          row(own_row)[column] = entry;
        });
    largest = small::max_over_group<cuda::kWarpSize>(largest);
    if (cuda::lane_index() == 0) atomicMax(&crew_.progress().largest_bits, largest);
    meeting_.hold();
    const Scaling<R> scaling(__ldcg(&crew_.progress().largest_bits));
    move_entries(
        block_walk(rows_, crew_.rank, false), [&](int own_row, int column) { return row(own_row)[column]; },
        [&](int own_row, int column, T entry) { row(own_row)[column] = scaling.applied(entry); });
    __syncthreads();
    return scaling;
  }

  /// Gives this thread's part of its column's sums.
  __device__ Sums<T> pass(int k, int x, int last) const {
    const int head_row = k - first_row_;
    if (last >= 0) {
      for (int at = max(head_row, 0) + cuda::thread_index(); at < rows_; at += kThreads)
        row(at)[x] = add_product(row(at)[x], -shared_.factors[x], row(at)[last]);
    }
    __syncthreads();
    if (lane_ >= lanes_) return {};
    const T factor = last >= 0 && column_ != x ? shared_.factors[column_] : T{};
    const bool changes = small::magnitude_bits(factor) != 0;
    const int source = max(last, 0);
    if (lane_ == 0 && head_row >= 0 && head_row < rows_) {
      T* const head = row(head_row);
      const T entry = add_product(head[column_], -factor, head[source]);
      if (changes) head[column_] = entry;
      heads()[column_] = entry;
    }

    // Passes go down and up in turn, so that each starts with the rows that are still in the cache.
    const int begin = max(head_row + 1, 0);
    int left = begin + lane_ < rows_ ? ceil_div(rows_ - begin - lane_, lanes_) : 0;
    const bool goes_up = passes_ % 2 != 0;
    const int step = (goes_up ? -lanes_ : lanes_) * crew_.stride();
    T* next = row(begin + lane_ + (goes_up ? (left - 1) * lanes_ : 0));
    Sums<T> sums{};
    const auto take = [&]<int InFlight>(std::integral_constant<int, InFlight>) {
#pragma unroll 1
      for (; left >= InFlight; left -= InFlight, next += InFlight * step) {
        T entries[InFlight];
        T xs[InFlight];
#pragma unroll
        for (int i = 0; i < InFlight; ++i) {
          entries[i] = add_product(next[i * step + column_], -factor, next[i * step + source]);
          xs[i] = next[i * step + x];
        }
#pragma unroll
        for (int i = 0; i < InFlight; ++i) {
          if (changes) next[i * step + column_] = entries[i];
          sums.dot = add_product(sums.dot, conjugate(xs[i]), entries[i]);
          sums.squares = add_square(sums.squares, entries[i]);
        }
      }
    };
    take(std::integral_constant<int, sizeof(T) == 16 ? 6 : 12>{});
    take(std::integral_constant<int, 3>{});
    take(std::integral_constant<int, 1>{});
    return sums;
  }

  /// The sum over a column's threads, for the one that owns it.
  __device__ Sums<T> over_block(Sums<T> sums) const {
    shared_.parts[cuda::thread_index()] = sums;
    __syncthreads();
    if (!owns_column()) return sums;
#pragma unroll 8
    for (int lane = 1; lane < lanes_; ++lane) sums += shared_.parts[lane * width_ + cuda::thread_index()];
    return sums;
  }

  __device__ Sums<T> over_crew(Sums<T> part) {
    const Sums<T> own = over_block(part);
    if (crew_.members == 1) return own;
    Sums<T>* const exchanged = exchanged_sums() + column_;
    if (owns_column()) exchanged[crew_.member * crew_.rank] = own;
    meeting_.hold();
    constexpr int kInFlight = 4;
    Sums<T> sums{};
#pragma unroll 1
    for (int first = lane_; lane_ < lanes_ && first < crew_.members; first += kInFlight * lanes_) {
      Sums<T> parts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int member = first + i * lanes_;
        parts[i] = member < crew_.members ? exchanged[member * crew_.rank] : Sums<T>{};
      }
#pragma unroll
      for (const Sums<T>& each : parts) sums += each;
    }
    return over_block(sums);
  }

  /// A barrier. With pivots it gives the bits of the largest squares of a column that waits, and in its last
  /// bits which that is.
  __device__ int longest_column(int turn, R squares) const {
    if (pivots_) {
      const bool waits = owns_column() && step_ == kNoStep;
      const int key = (small::magnitude_bits(squares) & ~kColumnMask) | (kColumnMask - column_);
      const int longest = __reduce_max_sync(0xffffffffU, waits ? key : -1);
      if (cuda::lane_index() == 0) shared_.keys[turn][cuda::warp_index()] = longest;
    }
    __syncthreads();
    return pivots_ ? __reduce_max_sync(0xffffffffU, shared_.keys[turn][cuda::lane_index() % kWarps]) : 0;
  }

  /// Works out what step k does to this thread's column, and gives its entry of R.
  __device__ T eliminate(int k, int x, T dot, T head, Scaling<R> scaling) {
    if (!owns_column()) return {};
    const T x_head = shared_.x_head;
    const R squares = shared_.x_squares;
    const auto [reflects, inverse_norm, weight, diagonal, turn] = Reflection<T>(x_head, squares);
    const T along = add_product(dot * inverse_norm, conjugate(diagonal), head);  // yᴴ times the column

    const bool waits = step_ == kNoStep && column_ != x;
    T entry{};
    if (waits) entry = reflects ? add_product(dot, conjugate(x_head), head) * inverse_norm : head;
    shared_.factors[column_] = waits ? along * (weight * inverse_norm) : T{};
    if (column_ == x) {
      step_ = k;
      entry = number<T>(small::root_from_inverse(squares, inverse_norm));
      shared_.columns[k] = x;
      shared_.inverse_norms[k] = inverse_norm;
      shared_.diagonal[k] = diagonal;
      shared_.turns[k % kWindowColumns] = turn;
      shared_.weights[k % kWindowColumns] = weight;
    }
    if (k % crew_.members != crew_.member) return entry;

    const Method method = crew_.call.method;
    store_in_core(k, column_, entry, scaling);
    if (has_vectors(method) && !waits) {
      crew_.at(crew_.area.couplings)[step_ + k * crew_.rank] =
          column_ == x ? number<T>(weight) : conjugate(along) * shared_.inverse_norms[step_];
      if (column_ == x) crew_.at(crew_.area.phases)[k] = turn;
    }
    return entry;
  }

  __device__ void store_in_core(int k, int column, T entry, Scaling<R> scaling) const {
    crew_.at(crew_.area.core)[k * crew_.rank + column] = entry;
    if (is_qr(crew_.call.method) && !is_finite(scaling.undone(entry)))
      atomicOr(&crew_.progress().overflows, 1);
  }

  /// Calls `visit(own_row, entry, ys)` on a part of a column, from the window's first row down, with the
  /// window's reflectors in that row.
  template <class Visit>
  __device__ void for_rows_of_column(int first, bool wanted, const Visit& visit) const {
    constexpr int kTileRows = 2 * kThreads / kWindowColumns;  // as fit in `parts`
    constexpr int kInFlight = sizeof(T) == 16 ? 2 : 8;
    T* const tile = reinterpret_cast<T*>(shared_.parts);
    const int lanes = kThreads / crew_.rank;
#pragma unroll 1
    for (int top = max(first - first_row_, 0); top < rows_; top += kTileRows) {
      const int end = min(top + kTileRows, rows_);
      for (int i = cuda::thread_index(); i < (end - top) * kWindowColumns; i += kThreads) {
        const int j = i % kWindowColumns;
        tile[i] = j < width_ ? reflector(top + i / kWindowColumns, first + j) : T{};
      }
      __syncthreads();
#pragma unroll 1
      for (int at = top + cuda::thread_index() / crew_.rank; wanted && at < end; at += kInFlight * lanes) {
        T entries[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          entries[i] = row(at + i * lanes < end ? at + i * lanes : at)[cuda::thread_index() % crew_.rank];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (const int own_row = at + i * lanes; own_row < end)
            visit(own_row, entries[i], tile + (own_row - top) * kWindowColumns);
        }
      }
      __syncthreads();
    }
  }

  /// Gives yᴴ B for the window's reflectors, row-major.
  __device__ const T* project_on_window(int first) {
    const int rank = crew_.rank;
    const int lanes = kThreads / rank;
    const int entries = kWindowColumns * rank;
    const bool works = cuda::thread_index() < lanes * rank;
    T* const sums = crew_.at(crew_.area.window_sums(rank, crew_.members));
    T* const parts = sums + entries;
    T own[kWindowColumns]{};
    for_rows_of_column(first, works, [&](int, T entry, const T* ys) {
#pragma unroll
      for (int j = 0; j < kWindowColumns; ++j) own[j] = add_product(own[j], conjugate(ys[j]), entry);
    });
    T* const own_parts = parts + ((crew_.member * lanes + cuda::thread_index() / rank) * entries +
                                  cuda::thread_index() % rank);
#pragma unroll
    for (int j = 0; j < kWindowColumns; ++j) {
      if (works) own_parts[j * rank] = own[j];
    }
    meeting_.hold();
    const int warp = cuda::warp_index() * crew_.members + crew_.member;
    for (int at = warp * cuda::kWarpSize + cuda::lane_index(); at < entries; at += crew_.members * kThreads) {
      T sum{};
#pragma unroll 8
      for (int part = 0; part < crew_.members * lanes; ++part) sum = sum + parts[part * entries + at];
      sums[at] = sum;
    }
    meeting_.hold();
    return sums;
  }

  /// Reflects the columns after the window. For those before it, the same sums are the couplings.
  __device__ void reflect_others(int first, Scaling<R> scaling) {
    const T* const sums = project_on_window(first);
    const int rank = crew_.rank;
    const int column = cuda::thread_index() % rank;
    if (crew_.member == 0 && cuda::thread_index() < first) {
      for (int k = first; k < first + width_; ++k) {
        store_in_core(k, column, T{}, scaling);
        crew_.at(crew_.area.couplings)[column + k * rank] =
            conjugate(sums[(k - first) * rank + column]) * shared_.inverse_norms[column];
      }
    }
    if (first + width_ == rank) return;
    T factors[kWindowColumns];
#pragma unroll
    for (int j = 0; j < kWindowColumns; ++j) {
      T along = sums[j * rank + column];
#pragma unroll
      for (int i = 0; i < j; ++i)
        along = add_product(along, sums[j * rank + first + i] * shared_.inverse_norms[first + i], factors[i]);
      factors[j] = along * -shared_.weights[j];
    }
    const bool works = cuda::thread_index() < kThreads / rank * rank && column >= first + width_;
    for_rows_of_column(first, works, [&](int own_row, T entry, const T* ys) {
#pragma unroll
      for (int j = 0; j < kWindowColumns; ++j) entry = add_product(entry, ys[j], factors[j]);
      row(own_row)[column] = entry;
    });
    for (int k = max(first, first_row_); k < min(first + width_, first_row_ + rows_); ++k) {
      if (works && cuda::thread_index() < rank)
        store_in_core(k, column, conjugate(shared_.turns[k - first]) * row(k - first_row_)[column], scaling);
    }
  }

  [[nodiscard]] __device__ T reflector(int own_row, int k) const {
    const T below = row(own_row)[shared_.columns[k]] * shared_.inverse_norms[k];
    const int at = first_row_ + own_row;
    return at > k ? below : at == k ? shared_.diagonal[k] : T{};
  }

  __device__ void store_reflectors() {
    T* const reflectors = crew_.at(crew_.area.reflectors) + first_row_;
    move_entries(
        block_walk(rows_, crew_.rank, true), [&](int own_row, int k) { return reflector(own_row, k); },
        [&](int own_row, int k, T entry) { reflectors[own_row + std::int64_t{k} * crew_.height] = entry; });
    meeting_.hold();  // for the phases
    const T* const phases = crew_.at(crew_.area.phases);
    move_entries(
        block_walk(max(0, min(rows_, crew_.rank - first_row_)), crew_.rank, false),
        [&](int own_row, int k) { return conjugate(reflector(own_row, k)) * phases[first_row_ + own_row]; },
        [&](int own_row, int k, T entry) {
          crew_.at(crew_.area.tops)[k + (first_row_ + own_row) * crew_.rank] = entry;
        });
  }

  const Crew<T>& crew_;
  SharedStorage<T>& shared_ = cuda::shared_storage<SharedStorage<T>>();
  Meeting meeting_;
  int most_rows_;
  int first_row_;
  int rows_;
  bool pivots_;
  T* panel_;
  int width_ = 0;  // of the window
  int lanes_ = 0;  // the threads that share a column; those left over idle
  int lane_ = 0;
  int column_ = 0;
  int passes_ = 0;
  int step_ = kNoStep;  // at which this thread's column was x
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    reflect_rows(const __grid_constant__ Call call, const __grid_constant__ Shares shares,
                 std::size_t panel_bytes) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) {
    if (crew.rank > 0) Reflector<T>(crew, panel_bytes).run();
  });
}

}  // namespace reflect_kernel
}  // namespace

void reflect(const Stages& stages) {
  using namespace reflect_kernel;
  const std::size_t panel_bytes = stages.schedule.panel_bytes;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    stages.launch_crews<reflect_rows<T>>(stages.schedule.reflecting, kThreads,
                                         reflecting_bytes(sizeof(T)) + panel_bytes, panel_bytes);
  });
}

}  // namespace nearlight::linalg::medium
