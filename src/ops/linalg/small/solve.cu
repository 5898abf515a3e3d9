// A X = B, for a triangular A or by LU with partial pivoting.
//
// The panel keeps the triangles with their pivots' reciprocals on the diagonal. The right-hand sides pass
// beside them, as many at a time as the layout has room for. A step of a substitution solves four rows with a
// thread for each column, and takes them off the other rows.

#include "ops/linalg/small/crew.cuh"

namespace nearlight::linalg::small {
namespace {

using SolveCall = CrewCall<EqualSystems, SystemOperands>;

enum class Triangle : std::uint8_t { lower, upper };

/// Also where a complex pivot's square is out of range.
template <class T>
__device__ T inverse_of(T pivot) {
  if constexpr (kIsComplex<T>) {
    const PowerOfTwo<Real<T>> scale(-exponent_of_bits<Real<T>>(magnitude_bits(pivot)));
    const T near_one = scale.times(pivot);
    return scale.times(conjugate(near_one) * (1 / square(near_one)));
  } else {
    return 1 / pivot;
  }
}

template <class Crew>
class Solver {
  using T = typename Crew::T;
  using R = Real<T>;

 public:
  __device__ Solver(const Crew& crew, const System& system, const SystemOperands& operands,
                    bool is_triangular)
      : crew_(crew),
        system_(system),
        operands_(operands),
        is_triangular_(is_triangular),
        size_(crew.padded(system.rows)),
        equations_(reinterpret_cast<Equation*>(&crew.at(0, crew.layout.most_rows + crew.layout.sides))) {}

  __device__ std::int32_t run() {
    load();
    scale_equations();
    if (!is_triangular_) factorize();
    const int room = crew_.layout.sides;
    const int sides = crew_.layout.crews == 1 ? system_.columns : crew_.layout.most_sides;
#pragma unroll 1
    for (int left = sides; left > 0; left -= room)
      solve_sides(sides - left, round_up(min(left, room), kStepColumns));
    const std::int32_t status = status_at_end();
    if (status != kStatusOk) store(0, system_.columns, [](int, int) { return not_a_number<T>(); });
    return status;
  }

 private:
  /// What a row of the panel holds.
  struct Equation {
    int row;       // of A and B
    int exponent;  // of the power of two that it is multiplied by
  };

  static __device__ bool underflows(T pivot) { return magnitude_bits(pivot) >> Range<R>::kFractionBits == 0; }

  __device__ void load() const {
    const auto is_given = [&](int row, int column) {
      const bool is_inside =
          row == column ? !operands_.unitriangular : !is_triangular_ || operands_.upper == (row < column);
      return is_inside && max(row, column) < system_.rows;
    };
    crew_.move(
        size_, size_, is_column_major(system_.a),
        [&](int row, int column) {
          return is_given(row, column) ? static_cast<const T*>(operands_.a)[offset_of(system_.a, row, column)]
                                       : number<T>(row == column ? 1 : 0);
        },
        [&](int row, int column, T entry) {
          crew_.at(row, column) = conjugate(entry, operands_.conjugate_a);
        });
    __syncthreads();
  }

  __device__ void scale_equations() const {
    for (int row = crew_.thread; row < size_; row += crew_.threads) {
      int largest = 0;
#pragma unroll 4
      for (int column = 0; column < size_; ++column)
        largest = max(largest, magnitude_bits(crew_.at(row, column)));
      note_input(largest);
      const int shift = equation_shift<R>(exponent_of_bits<R>(largest));
      equations_[row] = {row, shift};
      if (shift != 0) {
        const PowerOfTwo<R> scale(shift);
#pragma unroll 1
        for (int column = 0; column < size_; ++column)
          crew_.at(row, column) = scale.times(crew_.at(row, column));
      }
      if (!is_triangular_) continue;
      if (underflows(crew_.at(row, row))) atomicOr(&crew_.header->is_singular, 1);
      crew_.at(row, row) = inverse_of(crew_.at(row, row));
    }
    __syncthreads();
  }

  /// Only Inf and NaN matter.
  __device__ void note_input(int bits) const {
    if (exponent_of_bits<R>(bits) > Range<R>::kBias) atomicMax(&crew_.header->largest_bits, bits);
  }

  __device__ void factorize() {
#pragma unroll 1
    for (int k = 0; k < size_; k += kStepColumns) {
#pragma unroll 1
      for (int j = 0; j < kStepColumns; ++j) eliminate(k, j);
      const Interval rest{k + kStepColumns, size_};
      if (rest.first < size_) substitute<Triangle::lower>(k, rest);
    }
  }

  /// The row from k down with the largest entry in column k. Each warp finds it for itself.
  [[nodiscard]] __device__ int pivot_row(int k) const {
    constexpr int kLaneMask = cuda::kWarpSize - 1;
    const int lanes = min(crew_.threads, cuda::kWarpSize);
    int largest = -1;
    int place = k;
#pragma unroll 2
    for (int row = k + (crew_.thread & kLaneMask); row < size_; row += lanes) {
      const int bits = magnitude_bits(crew_.at(row, k)) & ~kLaneMask;
      place = bits > largest ? row : place;
      largest = max(largest, bits);
    }
    const int key = crew_.max_over_warp(largest < 0 ? -1 : largest | (kLaneMask - cuda::lane_index()));
    return __shfl_sync(0xffffffffU, place, kLaneMask - (key & kLaneMask));
  }

  /// Eliminates column j of the step that starts at `first`, within the step's columns.
  __device__ void eliminate(int first, int j) {
    const int k = first + j;
    const int from = pivot_row(k);
    const T pivot = crew_.at(from, k);
    const T displaced_head = crew_.at(k, k);
    T top[kStepColumns];
    T displaced[kStepColumns];
#pragma unroll
    for (int i = 1; i < kStepColumns; ++i) {
      top[i] = j + i < kStepColumns ? crew_.at(from, k + i) : T{};
      displaced[i] = j + i < kStepColumns ? crew_.at(k, k + i) : T{};
    }
    const T inverse = inverse_of(pivot);
    if (failure_ == kStatusOk)
      failure_ = !is_finite(pivot) ? kStatusNotFinite : underflows(pivot) ? kStatusSingular : kStatusOk;
    __syncthreads();

    for (int row = k + crew_.thread; row < size_; row += crew_.threads) {
      const T factor = (row == from ? displaced_head : crew_.at(row, k)) * inverse;
      T entries[kStepColumns];
#pragma unroll
      for (int i = 1; i < kStepColumns; ++i)
        entries[i] = row == from || j + i >= kStepColumns ? displaced[i] : crew_.at(row, k + i);
      crew_.at(row, k) = row == k ? inverse : factor;
#pragma unroll
      for (int i = 1; i < kStepColumns; ++i) {
        if (j + i < kStepColumns)
          crew_.at(row, k + i) = row == k ? top[i] : add_product(entries[i], -factor, top[i]);
      }
    }
    if (from != k) exchange_rows(k, from, first + kStepColumns);
    __syncthreads();
  }

  /// In the columns before k, and those from `later` on.
  __device__ void exchange_rows(int k, int other, int later) const {
    const auto exchange = [](auto& one, auto& another) {
      const auto kept = one;
      one = another;
      another = kept;
    };
    const int mirrored = crew_.threads - 1 - crew_.thread;  // the first threads are busy with the rows
    for (int column = mirrored; column < size_; column += crew_.threads) {
      if (column < k || column >= later) exchange(crew_.at(k, column), crew_.at(other, column));
      if (column == k) exchange(equations_[k], equations_[other]);
    }
  }

  /// One step of a substitution, in these columns. LU's lower triangle has ones on its diagonal.
  template <Triangle kTriangle>
  __device__ void substitute(int k, Interval columns) const {
    constexpr bool kIsUpper = kTriangle == Triangle::upper;
    for (int column = columns.first + crew_.thread; column < columns.end; column += crew_.threads) {
      StepRows<T> x = crew_.template part_at<StepRows<T>>(k, column);
#pragma unroll
      for (int turn = 0; turn < kStepColumns; ++turn) {
        const int j = kIsUpper ? kStepColumns - 1 - turn : turn;
        const StepRows<T> corner = crew_.template part_at<StepRows<T>>(k, k + j);
        if (kIsUpper || is_triangular_) x.at[j] = x.at[j] * corner.at[j];
#pragma unroll
        for (int i = 0; i < kStepColumns; ++i) {
          if (kIsUpper ? i < j : i > j) x.at[i] = add_product(x.at[i], -corner.at[i], x.at[j]);
        }
      }
      crew_.template part_at<StepRows<T>>(k, column) = x;
    }
    __syncthreads();
    crew_.subtract_step(k, kIsUpper ? Interval{0, k} : Interval{k + kStepColumns, size_}, columns);
  }

  __device__ void solve_sides(int first, int count) const {
    const int given = min(count, system_.columns - first);
    const Interval columns{size_, size_ + count};
    crew_.move(
        size_, count, is_column_major(system_.b) || given == 1,
        [&](int row, int side) {
          const int source = equations_[row].row;
          return source < system_.rows && side < given
                     ? static_cast<const T*>(operands_.b)[offset_of(system_.b, source, first + side)]
                     : T{};
        },
        [&](int row, int side, T entry) {
          note_input(magnitude_bits(entry));
          crew_.at(row, size_ + side) =
              PowerOfTwo<R>(equations_[row].exponent).times(conjugate(entry, operands_.conjugate_b));
        });
    __syncthreads();
    if (!is_triangular_ || !operands_.upper) {
#pragma unroll 1
      for (int k = 0; k < size_; k += kStepColumns) substitute<Triangle::lower>(k, columns);
    }
    if (!is_triangular_ || operands_.upper) {
#pragma unroll 1
      for (int k = size_ - kStepColumns; k >= 0; k -= kStepColumns) substitute<Triangle::upper>(k, columns);
    }
    store(first, max(given, 0), [&](int row, int side) {
      const T entry = crew_.at(row, size_ + side);
      if (!is_finite(entry)) atomicOr(&crew_.header->overflows, 1);
      return entry;
    });
    __syncthreads();
  }

  template <class Value>
  __device__ void store(int first, int count, const Value& value) const {
    crew_.for_entries(system_.rows, count, is_column_major(system_.x), [&](int row, int side) {
      static_cast<T*>(operands_.x)[offset_of(system_.x, row, first + side)] = value(row, side);
    });
  }

  [[nodiscard]] __device__ std::int32_t status_at_end() const {
    const CrewHeader header = *crew_.header;
    if (header.largest_bits != 0) return kStatusNotFinite;
    if (header.is_singular != 0) return kStatusSingular;
    return failure_ == kStatusOk && header.overflows != 0 ? kStatusNotFinite : failure_;
  }

  const Crew& crew_;
  const System& system_;
  const SystemOperands& operands_;
  bool is_triangular_;
  int size_;
  Equation* equations_;
  std::int32_t failure_ = kStatusOk;  // at LU's first bad pivot
};

template <class Crew>
__global__ void __launch_bounds__(kMostCrewThreads)
    solve_blocked(const __grid_constant__ SolveCall call, bool is_triangular) {
  const Crew crew{call.layout, call.workspace};
  crew.for_each(call.batch, call.operands.status, [&](const System& system) {
    return Solver<Crew>(crew, system, call.operands, is_triangular).run();
  });
}

void launch_solve(Job job, const SolveCall& call, const DeviceProperties& device, StreamView stream) {
  if (call.layout.blocks == 0) return;
  const cuda::Launch launch = call.launch("linalg::solve", device, stream);
  with_crew<PanelShape::rectangle>(job.dtype, call.layout, [&]<class Crew>(std::type_identity<Crew>) {
    cuda::launch<solve_blocked<Crew>>(launch, call, job.method == Method::solve_triangular);
  });
}

}  // namespace

void solve(Job job, const EqualSystems& batch, const SystemOperands& operands, const DeviceProperties& device,
           const Context& context) {
  const CrewLayout layout =
      crew_layout_of(job, {0, batch.count, batch.first.rows, batch.first.columns}, device);
  const Batch<EqualSystems> whole{batch};
  launch_solve(job, {whole, operands, layout, static_cast<std::byte*>(context.workspace)}, device,
               context.stream);
}

void solve(Job job, std::span<const Group> groups, const System* table_on_device,
           const SystemOperands& operands, const DeviceProperties& device, const Context& context) {
  auto* workspace = static_cast<std::byte*>(context.workspace);
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const CrewLayout layout = crew_layout_of(job, groups[i], device);
    launch_solve(job,
                 {Batch<EqualSystems>::of_group(groups, i, table_on_device), operands, layout, workspace},
                 device, context.stream);
    workspace += layout.workspace_bytes();
  }
}

}  // namespace nearlight::linalg::small
