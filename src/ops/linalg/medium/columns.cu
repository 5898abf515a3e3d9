// Householder QR, and the basis, of a B whose columns fit in the registers of a block.
//
// A team of warps holds a column, and a block a group of them. The reflectors come by a group at a time,
// through shared memory. In the QR, a group takes those of all groups before it as they appear, and then
// makes its own. So a step waits for its own block alone, and only a group's first step for another. The
// reflectors are those of reflect.cu.
//
// Each column is scaled on its own, and R is stored with that undone.

#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace column_kernels {

constexpr int kThreads = kHoldingWarps * cuda::kWarpSize;

template <class T>
struct SharedStorage {
  T reflectors[held_entries(sizeof(T)) * kThreads];
  T parts[2][kHoldingWarps];
  Real<T> weights[kHoldingWarps];
};

template <class T>
class HeldColumn {
  using R = Real<T>;
  static constexpr int kEntries = held_entries(sizeof(T));
  static constexpr int kRun = 4;  // entries that are skipped together

 public:
  __device__ explicit HeldColumn(const Crew<T>& crew)
      : crew_(crew),
        teams_(held_columns(sizeof(T), crew.height)),
        threads_(kThreads / teams_),
        team_(cuda::thread_index() / threads_),
        thread_(cuda::thread_index() % threads_) {}

  __device__ void triangularize() {
    unsigned* const finished = &crew_.progress().reflecting_arrivals;
    int known = 0;
#pragma unroll 1
    for (int group = crew_.member; group * teams_ < crew_.rank; group += crew_.members) {
      const int first = group * teams_;
      const int column = first + team_;
      const int exponent = load(column);
#pragma unroll 1
      for (int earlier = 0; earlier < group; ++earlier) {
        while (threadIdx.x == 0 && known <= earlier)
          known = static_cast<int>(ptx::read_and_acquire(finished));
        fetch(earlier * teams_);
#pragma unroll 1
        for (int team = 0; team < teams_; ++team) reflect(earlier * teams_, team, column < crew_.rank);
      }
      __syncthreads();
      R norm = 0;
#pragma unroll 1
      for (int team = 0; team < min(teams_, crew_.rank - first); ++team) {
        make_reflector(column, team == team_, norm);
        __syncthreads();
        reflect(first, team, team < team_ && column < crew_.rank);
      }
      if (column < crew_.rank) {
        each(0, [&](int i, int row) {
          if (row < crew_.height) stored(column)[row] = passing(team_, i);
        });
      }
      __syncthreads();
      if (threadIdx.x == 0) ptx::count_and_release(finished);
      if (column < crew_.rank) store_r(column, norm, exponent);
    }
    if (crew_.member == 0 && threadIdx.x == 0) crew_.progress().largest_bits = Scaling<R>::kBitsOfNone;
  }

  /// Takes a column of D L, or of the identity after those, through the reflectors.
  __device__ void form_basis() {
    const int rank = crew_.rank;
    const int column = crew_.member * teams_ + team_;
    const bool has_left = !is_qr(crew_.call.method);
    each(0, [&](int i, int row) {
      entries_[i] = number<T>(row == column ? 1 : 0);
      if (row >= rank || column >= rank) return;
      if (has_left) entries_[i] = crew_.at(crew_.area.left)[row + column * rank];
      entries_[i] = entries_[i] * crew_.at(crew_.area.phases)[row];
    });
    const int steps = has_left ? rank : min(rank, (crew_.member + 1) * teams_);
#pragma unroll 1
    for (int first = round_up(steps, teams_) - teams_; first >= 0; first -= teams_) {
      fetch(first);
#pragma unroll 1
      for (int team = min(teams_, steps - first) - 1; team >= 0; --team)
        reflect(first, team, column < crew_.vectors);
    }
    if (column >= crew_.vectors) return;
    each(0, [&](int i, int row) {
      if (row < crew_.height) crew_.at(crew_.area.basis)[row + column * crew_.height] = entries_[i];
    });
  }

 private:
  /// Calls `visit(i, row)` on this thread's entries, but for runs that lie above `top` or below the column.
  template <class Visit>
  __device__ void each(int top, const Visit& visit) const {
#pragma unroll
    for (int run = 0; run < kEntries; run += kRun) {
      if ((run + kRun) * threads_ <= top || run * threads_ >= crew_.height) continue;
#pragma unroll
      for (int i = run; i < run + kRun; ++i) visit(i, i * threads_ + thread_);
    }
  }

  [[nodiscard]] __device__ T& passing(int team, int i) const {
    return shared_.reflectors[i * kThreads + team * threads_ + thread_];
  }
  [[nodiscard]] __device__ T* stored(int step) const {
    return crew_.at(crew_.area.reflectors) + step * crew_.height;
  }
  [[nodiscard]] __device__ T& stored_weight(int step) const {
    return crew_.at(crew_.area.couplings)[step + step * crew_.rank];
  }

  /// Gives a lane the value of one of its team's warps, and zero if there are too few. A barrier.
  __device__ T of_warps(T value) {
    T* const parts = shared_.parts[turn_ ^= 1];
    if (cuda::lane_index() == 0) parts[cuda::warp_index()] = value;
    __syncthreads();
    const int warps = threads_ / cuda::kWarpSize;
    return cuda::lane_index() < warps ? parts[team_ * warps + cuda::lane_index()] : T{};
  }

  /// All threads call it, but only the teams that want it get their sum.
  __device__ T sum_over_team(T part, bool wanted) {
    if (wanted) part = sum_over_warp(part);
    if (teams_ == kHoldingWarps) return part;
    part = of_warps(part);
    return wanted ? sum_over_warp(part) : part;
  }

  /// Gives the exponent that undoes its scaling. A column that is not finite becomes zero.
  __device__ int load(int column) {
    const bool is_turned = crew_.is_turned;
    const Placement from = small::transposed(crew_.matrix.a, is_turned);
    const T* const first = static_cast<const T*>(crew_.call.operands.a) + small::offset_of(from, 0, column);
    const int rows = column < crew_.rank ? crew_.height : 0;
    each(0, [&](int i, int row) { entries_[i] = row < rows ? first[row * from.row_stride] : T{}; });
    int largest = 0;
    each(0, [&](int i, int) { largest = max(largest, small::magnitude_bits(entries_[i])); });
    const int biased = __reduce_max_sync(0xffffffffU, largest) >> Range<R>::kFractionBits;
    const auto of_warp = static_cast<int>(real_part(of_warps(number<T>(static_cast<R>(biased)))));
    const Scaling<R> scaling(__reduce_max_sync(0xffffffffU, of_warp) << Range<R>::kFractionBits);
    if (!scaling.has_input() && thread_ == 0) atomicOr(&crew_.progress().overflows, 1);
    each(0, [&](int i, int) {
      entries_[i] = scaling.applied(conjugate(entries_[i], crew_.call.operands.conjugate_a != is_turned));
    });
    return scaling.exponent;
  }

  /// Brings a group's reflectors into shared memory.
  __device__ void fetch(int first) const {
    __syncthreads();
    if (const int step = first + team_; step < crew_.rank) {
      T reflector[kEntries];
      each(step, [&](int i, int row) { reflector[i] = row < crew_.height ? stored(step)[row] : T{}; });
      if (thread_ == 0) shared_.weights[team_] = real_part(stored_weight(step));
      each(step, [&](int i, int) { passing(team_, i) = reflector[i]; });
    }
    __syncthreads();
  }

  __device__ void reflect(int first, int team, bool wanted) {
    const int top = wanted ? first + team : kEntries * kThreads;
    T reflector[kEntries];
    T dots[2]{};
    each(top, [&](int i, int) {
      reflector[i] = passing(team, i);
      dots[i % 2] = add_product(dots[i % 2], conjugate(reflector[i]), entries_[i]);
    });
    const R weight = shared_.weights[team];
    const T factor = sum_over_team(dots[0] + dots[1], wanted) * -weight;
    each(top, [&](int i, int) { entries_[i] = add_product(entries_[i], factor, reflector[i]); });
  }

  /// Sets `norm` to R's entry on the diagonal.
  __device__ void make_reflector(int step, bool wanted, R& norm) {
    T head{};
    R part = 0;
    each(wanted ? step : kEntries * kThreads, [&](int i, int row) {
      head = row == step ? entries_[i] : head;
      part = add_square(part, row >= step ? entries_[i] : T{});
    });
    head = sum_over_team(head, wanted);
    const R squares = real_part(sum_over_team(number<T>(part), wanted));
    if (!wanted) return;
    const Reflection<T> reflection(head, squares);
    each(0, [&](int i, int row) {
      passing(team_, i) = row > step    ? entries_[i] * reflection.inverse_norm
                          : row == step ? reflection.diagonal
                                        : T{};
    });
    norm = small::root_from_inverse(squares, reflection.inverse_norm);
    if (thread_ != 0) return;
    shared_.weights[team_] = reflection.weight;
    stored_weight(step) = number<T>(reflection.weight);
    crew_.at(crew_.area.phases)[step] = reflection.turn;
  }

  __device__ void store_r(int column, R norm, int exponent) const {
    const small::PowerOfTwo<R> unscale(exponent);
    each(0, [&](int i, int row) {
      if (row >= crew_.rank) return;
      const T entry = unscale.times(row < column ? conjugate(crew_.at(crew_.area.phases)[row]) * entries_[i]
                                                 : number<T>(row == column ? norm : 0));
      if (!is_finite(entry)) atomicOr(&crew_.progress().overflows, 1);
      crew_.at(crew_.area.core)[row * crew_.rank + column] = entry;
    });
  }

  const Crew<T>& crew_;
  SharedStorage<T>& shared_ = cuda::shared_storage<SharedStorage<T>>();
  int teams_;
  int threads_;  // of a team
  int team_;
  int thread_;
  int turn_ = 0;
  T entries_[kEntries]{};
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    reflect_columns(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) { HeldColumn<T>(crew).triangularize(); });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    form_columns(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) { HeldColumn<T>(crew).form_basis(); });
}

}  // namespace column_kernels
}  // namespace

void reflect_held(const Stages& stages) {
  using namespace column_kernels;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    stages.launch_crews<reflect_columns<T>>(stages.schedule.holding, kThreads, sizeof(SharedStorage<T>));
  });
}

void expand_held(const Stages& stages) {
  using namespace column_kernels;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    stages.launch<form_columns<T>>(stages.schedule.forming, kThreads, sizeof(SharedStorage<T>));
  });
}

}  // namespace nearlight::linalg::medium
