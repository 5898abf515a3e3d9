// A crew's view of its threads and its panel (see layout.hpp), and the stages that all elimination shares.
//
// A step takes four columns, so that an entry is loaded and stored once for four products. The identity pads
// a matrix to whole steps. Barriers are the block's, so crews that share one pad to the same size. No sum's
// order depends on the layout, so a matrix has the same results in any batch.
#pragma once

#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::small {

template <class Equal, class Operands>
struct CrewCall {
  Batch<Equal> batch;
  Operands operands;
  CrewLayout layout;
  std::byte* workspace;

  [[nodiscard]] cuda::Launch launch(const char* name, const DeviceProperties& device,
                                    StreamView stream) const {
    return {name,
            stream,
            layout.blocks,
            layout.crews * layout.threads,
            layout.shared_bytes(),
            batch.start,
            device.shared_bytes_per_block};
  }
};

using CholeskyCall = CrewCall<EqualFactorizations, FactorizationOperands>;

void launch_cholesky(DType dtype, const CholeskyCall& call, const DeviceProperties& device,
                     StreamView stream);

/// Within this many binary orders of 1, a matrix needs no scaling up.
inline constexpr int kHarmlessExponent = 24;

struct CrewHeader {
  int largest_bits;  ///< of the inputs
  int is_singular;
  int overflows;
};

/// A step's rows of one column.
template <class T>
struct alignas(kPackBytes) StepRows {
  T at[kStepColumns];
};

struct Interval {
  int first;
  int end;
};

/// A triangle's column has only the rows from its own step on, and before them room for those of one earlier
/// step.
enum class PanelShape : std::uint8_t { rectangle, triangle };

template <class Scalar, bool IsShared, PanelShape kShape>
struct Crew {
  using T = Scalar;
  using Index = std::conditional_t<IsShared, int, std::int64_t>;
  static_assert(sizeof(CrewHeader) <= kHeaderBytes);

  const CrewLayout& layout;
  std::byte* workspace;
  int threads = layout.threads;
  int index = cuda::thread_index() / threads;
  int thread = cuda::thread_index() % threads;
  std::byte* shared = &cuda::shared_storage<std::byte>() +
                      (IsShared ? index * (kHeaderBytes + static_cast<int>(layout.panel_bytes)) : 0);
  CrewHeader* header = reinterpret_cast<CrewHeader*>(shared);
  T* panel =
      reinterpret_cast<T*>(IsShared ? shared + kHeaderBytes : workspace + blockIdx.x * layout.panel_bytes);

  [[nodiscard]] __device__ T& at(int row, int column) const {
    if constexpr (kShape == PanelShape::rectangle) return panel[Index{column} * layout.stride + row];
    const int above = column & -kStepColumns;
    return panel[Index{column} * (layout.stride + kStepColumns) - Index{above} * (column - above / 2 - 1) +
                 (row + kStepColumns)];
  }

  template <class Part>
  [[nodiscard]] __device__ Part& part_at(int row, int column) const {
    return reinterpret_cast<Part&>(at(row, column));
  }

  /// A later column's entries in the rows of the step from k on.
  [[nodiscard]] __device__ StepRows<T>& step_rows(int k, int column) const {
    return part_at<StepRows<T>>(kShape == PanelShape::rectangle ? k : (column & -kStepColumns) - kStepColumns,
                                column);
  }

  [[nodiscard]] __device__ int padded(int rows) const {
    return layout.crews == 1 ? round_up(rows, kStepColumns) : layout.most_rows;
  }

  /// The largest among the crew's threads in this warp. Every lane of the warp calls it.
  [[nodiscard]] __device__ int max_over_warp(int value) const {
    if (threads >= cuda::kWarpSize) return __reduce_max_sync(0xffffffffU, value);
    for (int distance = 1; distance < threads; distance *= 2)
      value = max(value, __shfl_xor_sync(0xffffffffU, value, distance));
    return value;
  }

  /// Calls `work` with each of the crew's matrices, and stores the status that it returns.
  template <class Equal, class Work>
  __device__ void for_each(const Batch<Equal>& batch, std::int32_t* statuses, const Work& work) const {
    using Item = typename Batch<Equal>::Item;
    batch.begin();
    const std::int64_t crews = layout.crews;
    for (std::int64_t first = blockIdx.x * crews; first < batch.equal.count; first += gridDim.x * crews) {
      const bool exists = first + index < batch.equal.count;
      const Item item = exists ? batch[first + index] : Item{};
      if (thread == 0) *header = {};
      const std::int32_t status = work(item);
      if (exists && thread == 0 && statuses != nullptr) statuses[item.index] = status;
      __syncthreads();
    }
    batch.end();
  }

  /// Calls `visit(row, column)` on this thread's share of a matrix.
  template <class Visit>
  __device__ void for_entries(int rows, int columns, bool down_columns, const Visit& visit) const {
#pragma unroll 1
    for (EntryWalk walk(thread, threads, rows, columns, down_columns); walk.inside(); walk.advance())
      visit(walk.row(), walk.column());
  }

  /// Calls `put(row, column, fetch(row, column))` likewise, with several fetches in flight.
  template <class Fetch, class Put>
  __device__ void move(int rows, int columns, bool down_columns, const Fetch& fetch, const Put& put) const {
    constexpr int kInFlight = 8;
    EntryWalk walk(thread, threads, rows, columns, down_columns);
    while (walk.inside()) {
      T values[kInFlight];
      EntryWalk ahead = walk;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, ahead.advance())
        values[i] = ahead.inside() ? fetch(ahead.row(), ahead.column()) : T{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, walk.advance()) {
        if (walk.inside()) put(walk.row(), walk.column(), values[i]);
      }
    }
  }

  /// Takes the product of the step's columns and rows, from k on, off a part of the panel.
  __device__ void subtract_step(int k, Interval rows, Interval columns) const {
    constexpr int kPackSize = Pack<T>::kSize;
    const int steps = (columns.end - columns.first) / kStepColumns;
    const int height = rows.end - rows.first;
    // A triangle is folded: a step's columns go on with those of its mirror image.
    constexpr bool kFolds = kShape == PanelShape::triangle;
    for_entries((height + (kFolds ? kStepColumns : 0)) / kPackSize, kFolds ? (steps + 1) / 2 : steps, true,
                [&](int pack, int step) {
                  int row = rows.first + pack * kPackSize;
                  if constexpr (kFolds) {
                    const bool is_mirrored = row + step * kStepColumns >= rows.end;
                    if (is_mirrored && 2 * step + 1 == steps) return;
                    row += (is_mirrored ? -1 : step) * kStepColumns;
                    step = is_mirrored ? steps - 1 - step : step;
                  }
                  const int column = (columns.first + step * kStepColumns) & -kStepColumns;
                  Pack<T> left[kStepColumns];
                  Pack<T> sums[kStepColumns];
#pragma unroll
                  for (int j = 0; j < kStepColumns; ++j) {
                    left[j] = part_at<Pack<T>>(row, k + j);
                    sums[j] = part_at<Pack<T>>(row, column + j);
                  }
#pragma unroll
                  for (int j = 0; j < kStepColumns; ++j) {
                    const StepRows<T> right = step_rows(k, column + j);
#pragma unroll
                    for (int i = 0; i < kStepColumns; ++i) {
#pragma unroll
                      for (int e = 0; e < kPackSize; ++e)
                        sums[j].at[e] = add_product(sums[j].at[e], -left[i].at[e], right.at[i]);
                    }
                  }
#pragma unroll
                  for (int j = 0; j < kStepColumns; ++j) part_at<Pack<T>>(row, column + j) = sums[j];
                });
    __syncthreads();
  }
};

/// Calls `launch` with the identity of the crew type that suits the layout.
template <PanelShape kShape, class Launch>
void with_crew(DType dtype, const CrewLayout& layout, const Launch& launch) {
  with_scalar(dtype, [&]<class T>(T) {
    if (layout.is_shared) return launch(std::type_identity<Crew<T, true, kShape>>{});
    return launch(std::type_identity<Crew<T, false, kShape>>{});
  });
}

}  // namespace nearlight::linalg::small
