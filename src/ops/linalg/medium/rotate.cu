// The SVD of a core by one-sided Jacobi: rotations J make the columns of X = Rᵀ orthogonal, X J = W Σ, and so
// R = J̄ Σ Wᵀ.
//
// The columns come in groups of eight, which meet in a round-robin tournament, with a meeting of the crew
// after each round. In a match a warp keeps a column of one group in registers, and the other group's pass by
// through shared memory. Then a thread takes a row of J through all 64 rotations. A sweep starts with the
// pairs inside each group.
//
// A column that is next to zero is replaced by noise far below the rounding of the large ones. The rotations
// make that orthogonal to the others too, so W needs no filling up. Values at the noise's level count as
// zero.

#include <limits>

#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace rotate_kernel {

constexpr int kThreads = kGroupColumns * cuda::kWarpSize;

template <class R>
struct Noise {
  /// The least squared norm at which a rotation is still exact to rounding.
  static constexpr R kLeastRotated = std::is_same_v<R, float> ? 0x1p-90 : Range<double>::kLeastRotated;
  static constexpr R kLargestEntry = std::is_same_v<R, float> ? 0x1p-34 : 0x1p-200;
  /// More than the square of the 2-norm of a matrix of it.
  static constexpr R kZeroSquare = 8 * kLargestRank * kLargestEntry * kLargestEntry;

  static __device__ R entry(int row, int column, int sweep) {
    auto bits = static_cast<unsigned>((sweep * kLargestRank + column) * kLargestRank + row);
#pragma unroll
    for (int i = 0; i < 3; ++i) bits = (bits ^ (bits >> 15U)) * 0x9e3779b1U;
    return static_cast<R>(static_cast<int>(bits)) * (kLargestEntry * R{0x1p-31});
  }
};

/// The circle method: in each of `circle` rounds, an odd number, players 0 to `circle` all have a partner.
__host__ __device__ constexpr int first_player(int circle, int round, int slot) {
  return (round + slot) % circle;
}
__host__ __device__ constexpr int second_player(int circle, int round, int slot) {
  return slot == 0 ? circle : (round + circle - slot) % circle;
}

template <class T>
struct alignas(2 * sizeof(T)) Rotation {
  T sine;
  Real<T> cosine;

  __device__ void apply(T& first, T& second) const {
    const T old = first;
    first = add_product(old * cosine, -conjugate(sine), second);
    second = add_product(second * cosine, sine, old);
  }
};

template <class T>
struct SharedStorage {
  Rotation<T> rotations[kGroupColumns][kGroupColumns];  // by round and warp
  double squares[kGroupColumns];                        // of the columns in the seats
};

/// For cores of at most `Rows` rows.
template <class T, int Rows>
class Jacobi {
  static constexpr int kLaneRows = Rows / cuda::kWarpSize;

  using R = Real<T>;
  static constexpr double kUlp = std::numeric_limits<R>::epsilon();
  static constexpr double kOrthogonalCosine = 4 * kUlp;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

 public:
  __device__ explicit Jacobi(const Crew<T>& crew)
      : crew_(crew),
        meeting_(&crew.progress().rotating_arrivals, crew.members),
        size_(crew.rank),
        x_(crew.at(crew.area.core)),
        j_(has_vectors(crew.call.method) ? crew.at(crew.area.rotations) : nullptr) {}

  __device__ void run(int most_sweeps) {
    if (j_ != nullptr) {
      for (auto walk = crew_walk(crew_, size_, size_, true); walk.inside(); walk.advance())
        j_[walk.row() + walk.column() * size_] = number<T>(walk.row() == walk.column() ? 1 : 0);
    }
    meeting_.hold();
    bool is_settled = false;
#pragma unroll 1
    for (int count = 1; count <= most_sweeps && !is_settled; ++count) is_settled = sweep(count);
    if (crew_.member == 0 && threadIdx.x == 0)
      crew_.call.memory.core_status[crew_.index] = is_settled ? kStatusOk : kStatusNotConverged;
    take_values();
    meeting_.hold();
    store_sorted();
  }

 private:
  /// A lane's entries of a column. They are zero past its end.
  struct Column {
    T at[kLaneRows];
  };

  template <class Visit>
  static __device__ void each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) visit(i);
  }

  [[nodiscard]] __device__ int rows_from_lane(int column) const {
    return column < size_ ? size_ - cuda::lane_index() : 0;
  }

  __device__ void load(Column& to, const T* matrix, int column) const {
    const T* const first = matrix + (column * size_ + cuda::lane_index());
    const int rows = rows_from_lane(column);
    each([&](int i) { to.at[i] = i * cuda::kWarpSize < rows ? first[i * cuda::kWarpSize] : T{}; });
  }

  __device__ void store(T* matrix, int column, const Column& from) const {
    T* const first = matrix + (column * size_ + cuda::lane_index());
    const int rows = rows_from_lane(column);
    each([&](int i) {
      if (i * cuda::kWarpSize < rows) first[i * cuda::kWarpSize] = from.at[i];
    });
  }

  [[nodiscard]] __device__ R squared_norm(const Column& column) const {
    R sum = 0;
    each([&](int i) { sum = add_square(sum, column.at[i]); });
    return sum_over_warp(sum);
  }

  /// Tells whether the columns have settled.
  __device__ bool sweep(int count) {
    const int groups = ceil_div(size_, kGroupColumns);
    const int circle = (groups - 1) | 1;
    has_moved_ = false;
#pragma unroll 1
    for (int group = crew_.member; group < groups; group += crew_.members)
      play_within(group * kGroupColumns, count);
#pragma unroll 1
    for (int round = 0; round < circle; ++round) {
      meeting_.hold();
#pragma unroll 1
      for (int slot = crew_.member; 2 * slot < circle; slot += crew_.members) {
        const int first = first_player(circle, round, slot);
        const int second = second_player(circle, round, slot);
        if (second < groups) play(min(first, second) * kGroupColumns, max(first, second) * kGroupColumns);
      }
    }
    int* const unsettled_sweeps = &crew_.progress().unsettled_sweeps;
    if (has_moved_ && cuda::lane_index() == 0) atomicMax(unsettled_sweeps, count);
    meeting_.hold();
    return __ldcg(unsettled_sweeps) < count;
  }

  /// Notes the rotation for J, and tells whether there was one. It keeps the squared norms up to date, whose
  /// products need float64's range.
  __device__ bool orthogonalize(Column& first, Column& second, double& first_square, double& second_square,
                                Rotation<T>& note) {
    T parts[2]{};
    each([&](int i) { parts[i % 2] = add_product(parts[i % 2], conjugate(first.at[i]), second.at[i]); });
    const T cross = sum_over_warp(parts[0] + parts[1]);
    const double cross_real = real_part(cross);
    double cross_imaginary = 0;
    double cross_square = cross_real * cross_real;
    if constexpr (small::kIsComplex<T>) {
      cross_imaginary = cross.im;
      cross_square += cross_imaginary * cross_imaginary;
    }
    const double norms = first_square * second_square;
    // One comparison, since the branch of && would make the sums wait for each other.
    const bool are_long = min(small::magnitude_bits(first_square), small::magnitude_bits(second_square)) >=
                          small::magnitude_bits(double{Noise<R>::kLeastRotated});
    const bool is_due = cross_square > (are_long ? kOrthogonalCosine * kOrthogonalCosine * norms : kInfinity);
    Rotation<T> rotation{T{}, 1};
    if (is_due) {
      // tan 2θ = 2 cross / difference.
      const double difference = second_square - first_square;
      const double inverse_length = small::inverse_root(difference * difference + 4 * cross_square);
      const double cosine_square = 0.5 + fabs(difference) / 2 * inverse_length;
      const double inverse_cosine = small::inverse_root(cosine_square);
      const double factor = (difference < 0 ? -inverse_length : inverse_length) * inverse_cosine;
      rotation = {number<T>(static_cast<R>(cross_real * factor), static_cast<R>(cross_imaginary * factor)),
                  static_cast<R>(cosine_square * inverse_cosine)};
      each([&](int i) { rotation.apply(first.at[i], second.at[i]); });
      // A small rotation disturbs no other pair.
      has_moved_ |= cross_square > kUlp * norms || square(rotation.sine) > kUlp;
      const double gain = cross_square * factor * inverse_cosine;
      const bool cancels = 2 * fabs(gain) > (difference < 0 ? second_square : first_square);
      first_square -= gain;
      second_square += gain;
      if (cancels) {
        first_square = squared_norm(first);
        second_square = squared_norm(second);
      }
    }
    if (cuda::lane_index() == 0) note = rotation;
    return is_due;
  }

  /// Every column of one group with every column of another.
  __device__ void play(int first_column, int second_column) {
    const int warp = cuda::warp_index();
    Column own;
    Column guest;
    load(own, x_, first_column + warp);
    load(guest, x_, second_column + warp);
    double own_square = squared_norm(own);
    double guest_square = squared_norm(guest);
    bool has_rotated = false;
    int seat = warp;
#pragma unroll 1
    for (int round = 0;; ++round) {
      has_rotated |= orthogonalize(own, guest, own_square, guest_square, shared_.rotations[round][warp]);
      if (round == kGroupColumns - 1) break;
      store(seats_, seat, guest);
      if (cuda::lane_index() == 0) shared_.squares[seat] = guest_square;
      __syncthreads();
      seat = (seat + 1) % kGroupColumns;
      load(guest, seats_, seat);
      guest_square = shared_.squares[seat];
    }
    if (__syncthreads_or(has_rotated ? 1 : 0) == 0) return;
    store(x_, first_column + warp, own);
    store(x_, second_column + seat, guest);
    if (j_ == nullptr) return;
#pragma unroll 1
    for (int row = cuda::thread_index(); row < size_; row += kThreads) {
      T firsts[kGroupColumns];
      T seconds[kGroupColumns];
      load_row(firsts, row, first_column);
      load_row(seconds, row, second_column);
      // After eight rounds, the second group has shifted back to where it was.
#pragma unroll 1
      for (int round = 0; round < kGroupColumns; ++round) {
#pragma unroll
        for (int i = 0; i < kGroupColumns; ++i) shared_.rotations[round][i].apply(firsts[i], seconds[i]);
        shift_down<kGroupColumns>(seconds);
      }
      store_row(firsts, row, first_column);
      store_row(seconds, row, second_column);
    }
    __syncthreads();
  }

  /// Every pair of one group.
  __device__ void play_within(int first_column, int sweep) {
    constexpr int kCircle = kGroupColumns - 1;
    constexpr int kSlots = kGroupColumns / 2;
    const int warp = cuda::warp_index();
    Column first;
    Column second;
    load(first, x_, first_column + warp);
    store(seats_, warp, first);
    const R least = sweep == 1 ? Noise<R>::kZeroSquare : 4 * Noise<R>::kLeastRotated;
    if (squared_norm(first) < least && first_column + warp < size_) {
#pragma unroll 1
      for (int row = cuda::lane_index(); row < size_; row += cuda::kWarpSize)
        seats_[warp * size_ + row] = number<T>(Noise<R>::entry(row, first_column + warp, sweep));
      has_moved_ = true;
    }
    __syncthreads();
#pragma unroll 1
    for (int round = 0; round < kCircle; ++round) {
      if (warp < kSlots) {
        const int players[2] = {first_player(kCircle, round, warp), second_player(kCircle, round, warp)};
        load(first, seats_, players[0]);
        load(second, seats_, players[1]);
        double squares[2] = {squared_norm(first), squared_norm(second)};
        orthogonalize(first, second, squares[0], squares[1], shared_.rotations[round][warp]);
        store(seats_, players[0], first);
        store(seats_, players[1], second);
      }
      __syncthreads();
    }
    load(first, seats_, warp);
    store(x_, first_column + warp, first);
#pragma unroll 1
    for (int row = cuda::thread_index(); j_ != nullptr && row < size_; row += kThreads) {
      T entries[kGroupColumns];
      load_row(entries, row, first_column);
#pragma unroll 1
      for (int round = 0; round < kCircle; ++round) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          shared_.rotations[round][slot].apply(entries[first_player(kCircle, 0, slot)],
                                               entries[second_player(kCircle, 0, slot)]);
        }
        shift_down<kCircle>(entries);
      }
      store_row(entries, row, first_column);
    }
    __syncthreads();
  }

  template <int Count>
  static __device__ void shift_down(T (&entries)[kGroupColumns]) {
    const T first = entries[0];
#pragma unroll
    for (int i = 0; i + 1 < Count; ++i) entries[i] = entries[i + 1];
    entries[Count - 1] = first;
  }

  __device__ void load_row(T (&to)[kGroupColumns], int row, int first_column) const {
#pragma unroll
    for (int i = 0; i < kGroupColumns; ++i)
      to[i] = first_column + i < size_ ? j_[row + (first_column + i) * size_] : T{};
  }

  __device__ void store_row(const T (&from)[kGroupColumns], int row, int first_column) const {
#pragma unroll
    for (int i = 0; i < kGroupColumns; ++i) {
      if (first_column + i < size_) j_[row + (first_column + i) * size_] = from[i];
    }
  }

  template <class Visit>
  __device__ void for_own_columns(const Visit& visit) const {
#pragma unroll 1
    for (int column = crew_.member * kGroupColumns + cuda::warp_index(); column < size_;
         column += crew_.members * kGroupColumns) {
      visit(column);
    }
  }

  /// Leaves W in X's place, and L in J's.
  __device__ void take_values() const {
    for_own_columns([&](int column) {
      Column vector;
      load(vector, x_, column);
      const R squares = squared_norm(vector);
      const R inverse = squares >= Noise<R>::kLeastRotated ? small::inverse_root(squares) : 0;
      each([&](int i) { vector.at[i] = vector.at[i] * inverse; });
      store(x_, column, vector);
      __syncwarp();
      R value = squares >= Noise<R>::kZeroSquare ? small::root_from_inverse(squares, inverse) : 0;
      if (j_ != nullptr) {
        // The rotations' rounding has stretched J's column as much as X's.
        load(vector, j_, column);
        const R inverse_stretch = small::inverse_root(squared_norm(vector));
        value *= inverse_stretch;
        each([&](int i) { vector.at[i] = conjugate(vector.at[i]) * inverse_stretch; });
        store(j_, column, vector);
      }
      if (cuda::lane_index() == 0) crew_.template at<R>(crew_.area.unsorted)[column] = value;
    });
  }

  __device__ void store_sorted() const {
    const R* const values = crew_.template at<R>(crew_.area.unsorted);
    for_own_columns([&](int column) {
      const R value = values[column];
      int before = 0;
      for (int other = cuda::lane_index(); other < size_; other += cuda::kWarpSize)
        before += values[other] > value || (values[other] == value && other < column) ? 1 : 0;
      const int place = cuda::sum_over_lanes(before);
      if (cuda::lane_index() == 0) crew_.template at<R>(crew_.area.values)[place] = value;
      if (j_ == nullptr) return;
      Column vector;
      load(vector, x_, column);
      store(crew_.at(crew_.area.right), place, vector);
      load(vector, j_, column);
      store(crew_.at(crew_.area.left), place, vector);
    });
  }

  const Crew<T>& crew_;
  SharedStorage<T>& shared_ = cuda::shared_storage<SharedStorage<T>>();
  T* seats_ = reinterpret_cast<T*>(&shared_ + 1);  // a group's columns
  Meeting meeting_;
  int size_;
  T* x_;
  T* j_;
  bool has_moved_ = false;
};

template <class T, int Rows>
__global__ void __launch_bounds__(kThreads, rotating_blocks_that_fit(sizeof(T), Rows))
    rotate_columns(const __grid_constant__ Call call, const __grid_constant__ Shares shares,
                   int most_sweeps) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) { Jacobi<T, Rows>(crew).run(most_sweeps); });
}

}  // namespace rotate_kernel
}  // namespace

void rotate(const Stages& stages) {
  using namespace rotate_kernel;
  const int most_sweeps = 2 * stages.job.most_sweeps;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    const std::size_t bytes =
        sizeof(SharedStorage<T>) + sizeof(T) * kGroupColumns * stages.schedule.most_rank;
    const Shares& shares = stages.schedule.rotating;
    if (stages.schedule.most_rank <= kLargestRank / 2) {
      stages.launch_crews<rotate_columns<T, kLargestRank / 2>>(shares, kThreads, bytes, most_sweeps);
    } else {
      stages.launch_crews<rotate_columns<T, kLargestRank>>(shares, kThreads, bytes, most_sweeps);
    }
  });
}

}  // namespace nearlight::linalg::medium
