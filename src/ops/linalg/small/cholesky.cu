// A = L Lᴴ, four columns a step with two barriers.
//
// Every thread factorizes the step's corner for itself, and then solves a row under it. That row also goes,
// conjugated, to the top of the column with its number, where the update of the rest finds it.

#include "ops/linalg/small/crew.cuh"

namespace nearlight::linalg::small {
namespace {

template <class Crew>
class Cholesky {
  using T = typename Crew::T;
  using R = Real<T>;

 public:
  __device__ Cholesky(const Crew& crew, const Factorization& matrix, const FactorizationOperands& operands)
      : crew_(crew), matrix_(matrix), operands_(operands), size_(crew.padded(matrix.rows)) {}

  __device__ std::int32_t run() {
    const int exponent = load();
    // L has half the exponent. It cannot overflow, and scaling down could turn a small pivot into 0.
    const int half = exponent < -kHarmlessExponent ? exponent / 2 : 0;
    if (half != 0) {
      const PowerOfTwo<R> up(-2 * half);
      crew_.for_entries(matrix_.rows, matrix_.rows, true, [&](int row, int column) {
        if (row >= column) crew_.at(row, column) = up.times(crew_.at(row, column));
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < size_; k += kStepColumns) eliminate(k);
    for (int row = crew_.thread; row < size_; row += crew_.threads)
      crew_.at(row, row) = number<T>(sqrt(real_part(crew_.at(row, row))));
    __syncthreads();

    const bool is_finite = exponent <= Range<R>::kBias;
    const PowerOfTwo<R> down(half);
    crew_.for_entries(matrix_.rows, matrix_.rows, is_column_major(matrix_.left), [&](int row, int column) {
      const T entry = row >= column ? down.times(crew_.at(row, column)) : T{};
      static_cast<T*>(operands_.left)[offset_of(matrix_.left, row, column)] =
          is_finite && is_definite_ ? entry : not_a_number<T>();
    });
    return !is_finite ? kStatusNotFinite : is_definite_ ? kStatusOk : kStatusNotPositiveDefinite;
  }

 private:
  /// L's entries on a step's diagonal block, with the pivots in place of their roots.
  struct Corner {
    StepRows<T> rows[kStepColumns];
    R inverse_roots[kStepColumns];
  };

  /// Gives the exponent of the largest entry.
  [[nodiscard]] __device__ int load() const {
    int largest = 0;
    crew_.move(
        size_, size_, is_column_major(matrix_.a),
        [&](int row, int column) {
          return column <= row && row < matrix_.rows
                     ? static_cast<const T*>(operands_.a)[offset_of(matrix_.a, row, column)]
                     : T{};
        },
        [&](int row, int column, T entry) {
          if (row < (column & -kStepColumns)) return;
          entry = row == column ? number<T>(real_part(entry)) : conjugate(entry, operands_.conjugate_a);
          largest = max(largest, magnitude_bits(entry));
          crew_.at(row, column) = row == column && row >= matrix_.rows ? number<T>(1) : entry;
        });
    largest = crew_.max_over_warp(largest);
    __syncthreads();
    if (crew_.thread % cuda::kWarpSize == 0) atomicMax(&crew_.header->largest_bits, largest);
    __syncthreads();
    return exponent_of_bits<R>(crew_.header->largest_bits);
  }

  /// A row's first `count` entries of L in the step's columns.
  [[nodiscard]] __device__ StepRows<T> solved(const Corner& corner, int k, int row, int count) const {
    StepRows<T> entries{};
#pragma unroll
    for (int j = 0; j < count; ++j) {
      T sum = crew_.at(row, k + j);
#pragma unroll
      for (int i = 0; i < j; ++i) sum = add_product(sum, -entries.at[i], conjugate(corner.rows[j].at[i]));
      entries.at[j] = sum * corner.inverse_roots[j];
    }
    return entries;
  }

  // An entry of L that overflows spoils its row's pivot, so the pivots tell all.
  __device__ void eliminate(int k) {
    Corner corner{};
#pragma unroll
    for (int j = 0; j < kStepColumns; ++j) {
      corner.rows[j] = solved(corner, k, k + j, j);
      R pivot = real_part(crew_.at(k + j, k + j));
#pragma unroll
      for (int i = 0; i < j; ++i) pivot -= square(corner.rows[j].at[i]);
      is_definite_ = is_definite_ && pivot > 0;
      corner.rows[j].at[j] = number<T>(pivot);
      corner.inverse_roots[j] = rsqrt(pivot);
    }
    const Interval rest{k + kStepColumns, size_};
    for (int row = rest.first + crew_.thread; row < size_; row += crew_.threads) {
      StepRows<T> entries = solved(corner, k, row, kStepColumns);
#pragma unroll
      for (int j = 0; j < kStepColumns; ++j) {
        crew_.at(row, k + j) = entries.at[j];
        entries.at[j] = conjugate(entries.at[j]);
      }
      crew_.step_rows(k, row) = entries;
    }
    __syncthreads();
    if (crew_.thread == 0) {
#pragma unroll
      for (int j = 0; j < kStepColumns; ++j) {
#pragma unroll
        for (int i = 0; i <= j; ++i) crew_.at(k + j, k + i) = corner.rows[j].at[i];
      }
    }
    crew_.subtract_step(k, rest, rest);
  }

  const Crew& crew_;
  const Factorization& matrix_;
  const FactorizationOperands& operands_;
  int size_;
  bool is_definite_ = true;
};

/// Room for three half crews on a multiprocessor. Complex numbers and the workspace need more registers.
template <class Crew>
constexpr int kBoundThreads = kIsComplex<typename Crew::T> || sizeof(typename Crew::Index) > sizeof(int)
                                  ? kMostCrewThreads
                                  : kMostCrewThreads * 3 / 2;

template <class Crew>
__global__ void __launch_bounds__(kBoundThreads<Crew>)
    cholesky_blocked(const __grid_constant__ CholeskyCall call) {
  const Crew crew{call.layout, call.workspace};
  crew.for_each(call.batch, call.operands.status, [&](const Factorization& matrix) {
    return Cholesky<Crew>(crew, matrix, call.operands).run();
  });
}

}  // namespace

void launch_cholesky(DType dtype, const CholeskyCall& call, const DeviceProperties& device,
                     StreamView stream) {
  const cuda::Launch launch = call.launch("linalg::cholesky", device, stream);
  with_crew<PanelShape::triangle>(dtype, call.layout, [&]<class Crew>(std::type_identity<Crew>) {
    cuda::launch<cholesky_blocked<Crew>>(launch, call);
  });
}

}  // namespace nearlight::linalg::small
