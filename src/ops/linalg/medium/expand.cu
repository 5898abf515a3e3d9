// The basis of a B that is too tall for columns.cu: Q L = D L − Y (T Yᴴ D L), where L is filled up with the
// identity. Then the products that the polar decomposition and a wide QR need.

#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace expand_kernels {

constexpr int kThreads = 256;
constexpr int kTileColumns = 8;
constexpr int kAhead = 8;

/// Entry `row` of Yᴴ D L in a column.
template <class T>
__device__ T projection(const Crew<T>& crew, int row, int column) {
  const int rank = crew.rank;
  if (column >= rank)
    return conjugate(crew.at(crew.area.reflectors)[column + std::int64_t{row} * crew.height]);
  const T* const tops = crew.at(crew.area.tops) + row;
  if (is_qr(crew.call.method)) return tops[column * rank];
  const T* const left = crew.at(crew.area.left) + column * rank;
  T sum{};
#pragma unroll kAhead
  for (int inner = 0; inner < rank; ++inner) sum = add_product(sum, tops[inner * rank], left[inner]);
  return sum;
}

/// A block takes a column of the weights and a thread an entry, by back substitution.
template <class T>
__global__ void __launch_bounds__(kLargestRank)
    solve_for_weights(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  __shared__ T solved[kLargestRank];
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) {
    if (held_columns(sizeof(T), crew.height) > 0) return;
    const int rank = crew.rank;
    const int row = cuda::thread_index();
    const T* const couplings = crew.at(crew.area.couplings) + row;
    T rest = row < rank ? projection(crew, row, crew.member) : T{};
#pragma unroll 1
    for (int last = rank - 1; last >= 0; last -= kAhead) {
      T ahead[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) ahead[i] = row <= last - i ? couplings[(last - i) * rank] : T{};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (row == last - i) solved[row] = rest * real_part(ahead[i]);
        __syncthreads();
        if (row < last - i) rest = add_product(rest, -ahead[i], solved[last - i]);
      }
    }
    if (row < rank) crew.at(crew.area.weights)[row + std::int64_t{crew.member} * rank] = solved[row];
  });
}

/// Calls `put(row, column, Σ a(row, k) · b(k, column))` for k below the rank. A warp's lanes take
/// neighbouring rows. These products are a small part of the time, so they go through the cache alone.
template <class T, class A, class B, class Put>
__device__ void multiply(const Crew<T>& crew, int rows, int columns, const A& a, const B& b, const Put& put) {
  constexpr int kWarps = kThreads / cuda::kWarpSize;
  for (small::EntryWalk tile(crew.member * kWarps + cuda::warp_index(), crew.members * kWarps,
                             ceil_div(rows, cuda::kWarpSize), ceil_div(columns, kTileColumns), false);
       tile.inside(); tile.advance()) {
    const int row = tile.row() * cuda::kWarpSize + cuda::lane_index();
    const int first = tile.column() * kTileColumns;
    if (row >= rows) continue;
    T sums[kTileColumns]{};
#pragma unroll 4
    for (int k = 0; k < crew.rank; ++k) {
      const T factor = a(row, k);
#pragma unroll
      for (int i = 0; i < kTileColumns; ++i)
        sums[i] = add_product(sums[i], factor, b(k, min(first + i, columns - 1)));
    }
#pragma unroll
    for (int i = 0; i < kTileColumns; ++i) {
      if (first + i < columns) put(row, first + i, sums[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    form_basis(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) {
    if (held_columns(sizeof(T), crew.height) > 0) return;
    const std::int64_t height = crew.height;
    const std::int64_t rank = crew.rank;
    multiply(
        crew, crew.height, crew.vectors,
        [&](int row, int k) { return crew.at(crew.area.reflectors)[row + k * height]; },
        [&](int k, int column) { return crew.at(crew.area.weights)[k + column * rank]; },
        [&](int row, int column, T sum) {
          T entry = number<T>(row == column ? 1 : 0);
          if (row < rank && column < rank) {
            if (!is_qr(call.method)) entry = crew.at(crew.area.left)[row + column * rank];
            entry = entry * crew.at(crew.area.phases)[row];
          }
          crew.at(crew.area.basis)[row + column * height] = entry + -sum;
        });
  });
}

/// A matrix in memory, which may be read conjugated.
template <class T>
struct Factor {
  const T* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
  bool is_conjugated;

  __device__ T operator()(int row, int column) const {
    return conjugate(data[row * row_stride + column * column_stride], is_conjugated);
  }
};

/// The transpose of Qᴴ times a wide A's last columns. Those are not scaled.
template <class T>
__device__ void complete_r(const Crew<T>& crew) {
  const int rank = crew.rank;
  const std::int64_t rest = crew.matrix.columns - rank;
  multiply(
      crew, crew.matrix.columns - rank, rank, [&](int column, int k) { return crew.input(k, rank + column); },
      Factor<T>{crew.at(crew.area.basis), 1, rank, true},
      [&](int column, int row, T sum) {
        if (!is_finite(sum)) atomicOr(&crew.progress().overflows, 1);
        crew.at(crew.area.product)[column + row * rest] = sum;
      });
}

/// The basis times Vᴴ, and H = F Σ Fᴴ for A's right singular vectors F.
template <class T>
__device__ void form_polar_factors(const Crew<T>& crew) {
  const std::int64_t height = crew.height;
  const int size = crew.matrix.columns;
  const Factor<T> basis{crew.at(crew.area.basis), 1, height, false};
  multiply(crew, crew.height, crew.rank, basis, Factor<T>{crew.at(crew.area.right), crew.rank, 1, false},
           [&](int row, int column, T sum) { crew.at(crew.area.product)[row + column * height] = sum; });

  const Factor<T> vectors = crew.is_turned ? basis : Factor<T>{crew.at(crew.area.right), 1, size, true};
  const Real<T>* const values = crew.template at<Real<T>>(crew.area.values);
  const Scaling<Real<T>> scaling(crew.progress().largest_bits);
  multiply(
      crew, size, size, [&](int row, int k) { return vectors(row, k) * values[k]; },
      [&](int k, int column) { return conjugate(vectors(column, k)); },
      [&](int row, int column, T sum) {
        if (!is_finite(scaling.undone(sum))) atomicOr(&crew.progress().overflows, 1);
        crew.at(crew.area.square)[row + std::int64_t{column} * size] = scaling.undone(sum);
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    form_products(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) {
    if (call.method == Method::polar) {
      form_polar_factors(crew);
    } else {
      complete_r(crew);
    }
  });
}

}  // namespace expand_kernels
}  // namespace

void expand(const Stages& stages) {
  using namespace expand_kernels;
  const Schedule& schedule = stages.schedule;
  const Method method = stages.job.method;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    if (schedule.has_unheld) {
      stages.launch<solve_for_weights<T>>(schedule.vectors,
                                          round_up(std::max(schedule.most_rank, 1), cuda::kWarpSize));
      stages.launch<form_basis<T>>(schedule.entries, kThreads);
    }
    if (method == Method::polar || (is_qr(method) && schedule.has_wide))
      stages.launch<form_products<T>>(schedule.entries, kThreads);
  });
}

}  // namespace nearlight::linalg::medium
