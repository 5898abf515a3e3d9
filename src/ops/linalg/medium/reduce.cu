// Reflectors from both sides take a Hermitian matrix to a real tridiagonal one, A = Q T Qᴴ, in one block.
//
// Step k takes its x from column k − 1, and its reflector is that of reflect.cu. With p = weight · A y and
// w = p − (weight / 2) (yᴴp) y, the two reflections are A −= y wᴴ + w yᴴ. One pass over the lower triangle
// makes the last step's change and this step's product. Between passes a thread takes a row.
//
// The triangle lies in strips of four columns, each from its first column's row down. The last strips, which
// most passes visit, are in shared memory.

#include "ops/linalg/medium/crew.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace reduce_kernel {

constexpr int kMostThreads = kLargestRank;
constexpr int kMostWarps = kMostThreads / cuda::kWarpSize;

template <class T>
struct alignas(16) SharedStorage {
  Real<T> parts[2][kMostWarps];
  T x_head;
  T p_head;
};

/// Each warp of a pass has a vector for its part of the product, and there are only so many as fit in this.
template <class T>
constexpr int kMostPartEntries = (64 << 10) / sizeof(T);

/// Of shared memory, before the strips.
template <class T>
__host__ __device__ constexpr int vector_entries(int padded_size, int threads) {
  return 3 * padded_size + std::min(threads / cuda::kWarpSize * padded_size, int{kMostPartEntries<T>});
}

template <class T>
class Reduction {
  using R = Real<T>;
  static_assert(sizeof(SharedStorage<T>) + sizeof(T) * vector_entries<T>(kLargestRank, kMostThreads) <=
                cuda::kPortableSharedBytes);

 public:
  __device__ Reduction(const Crew<T>& crew, int shared_entries)
      : crew_(crew),
        size_(round_up(crew.rank, kStripColumns)),
        warps_(min(threads_ / cuda::kWarpSize, kMostPartEntries<T> / size_)),
        room_(shared_entries - vector_entries<T>(size_, threads_)) {}

  __device__ void run() const {
    load();
    const int rank = crew_.rank;
    const int row = cuda::thread_index();
    R* const diagonal = crew_.template at<R>(crew_.area.tridiagonal);
    T y{};
    T w{};
    T y_head{};
    T w_head{};
    T phase = number<T>(1);
    store_step(0, y, 0, phase);
#pragma unroll 1
    for (int k = 1;; ++k) {
      const T x = row >= k - 1 && row < rank ? reflected(at(row, k - 1), y, w, y_head, w_head) : T{};
      if (row == k - 1) diagonal[row] = real_part(x);
      if (k == rank) return;
      if (row == k) shared_.x_head = x;
      if (row < size_) {
        last_y_[row] = y;
        last_w_[row] = w;
      }
      const R squares = sum_over_block(0, row >= k ? square(x) : 0);
      const Reflection<T> reflection(shared_.x_head, squares);
      y_head = reflection.diagonal;
      y = row > k ? x * reflection.inverse_norm : row == k ? y_head : T{};
      if (row < size_) y_[row] = y;
      __syncthreads();

      if (row == threads_ - 1) {
        phase = small::phase_of(phase * reflection.turn);  // which makes the couplings real
        diagonal[rank + k - 1] = small::root_from_inverse(squares, reflection.inverse_norm);
      }
      store_step(k, y, reflection.weight, phase);
      const T p = pass(k) * reflection.weight;
      if (row == k) shared_.p_head = p;
      const R overlap = sum_over_block(1, real_part(conjugate(y) * p)) * (reflection.weight / 2);
      w = p + y * -overlap;
      w_head = shared_.p_head + y_head * -overlap;
    }
  }

 private:
  /// An entry after a step, given y and w in its row and in its column.
  static __device__ T reflected(T entry, T y, T w, T y_of_column, T w_of_column) {
    return add_product(add_product(entry, -y, conjugate(w_of_column)), -w, conjugate(y_of_column));
  }

  [[nodiscard]] __device__ bool is_shared(int height) const { return strip_entries(height) <= room_; }

  /// Where the strip of this height starts.
  static __device__ int start_of(int height) { return strip_entries(height - kStripColumns); }

  [[nodiscard]] __device__ T& at(int row, int column) const {
    const int first = column / kStripColumns * kStripColumns;
    const int height = size_ - first;
    T* const strips = is_shared(height) ? shared_strips_ : crew_.at(crew_.area.core);
    return strips[start_of(height) + (column - first) * height + row - first];
  }

  __device__ void load() const {
    const small::EntryWalk walk = block_walk(size_, size_, small::is_column_major(crew_.matrix.a));
    const auto is_kept = [](int row, int column) { return row / kStripColumns >= column / kStripColumns; };
    int largest = 0;
    move_entries(
        walk,
        [&](int row, int column) {
          const bool is_given = is_kept(row, column) && max(row, column) < crew_.rank;
          return is_given ? conjugate(crew_.input(max(row, column), min(row, column)), row < column) : T{};
        },
        [&](int row, int column, T entry) {
          if (row == column) entry = number<T>(real_part(entry));
          largest = max(largest, small::magnitude_bits(entry));
          if (is_kept(row, column)) at(row, column) = entry;
        });
    largest = small::max_over_group<cuda::kWarpSize>(largest);
    if (cuda::lane_index() == 0) atomicMax(&crew_.progress().largest_bits, largest);
    for (int i = cuda::thread_index(); i < warps_ * size_; i += threads_) parts_[i] = T{};
    __syncthreads();
    const Scaling<R> scaling(__ldcg(&crew_.progress().largest_bits));
#pragma unroll 1
    for (int column = cuda::warp_index(); column < size_; column += threads_ / cuda::kWarpSize) {
      const int first = column / kStripColumns * kStripColumns;
      T* const entries = &at(first, column);
      for (int i = cuda::lane_index(); i < size_ - first; i += cuda::kWarpSize)
        entries[i] = scaling.applied(entries[i]);
    }
    __syncthreads();
  }

  /// Where `form_columns` takes them from.
  __device__ void store_step(int k, T y, R weight, T phase) const {
    const int row = cuda::thread_index();
    if (!has_vectors(crew_.call.method)) return;
    if (row < crew_.rank) crew_.at(crew_.area.reflectors)[row + k * crew_.rank] = y;
    if (row != threads_ - 1) return;
    crew_.at(crew_.area.couplings)[k + k * crew_.rank] = number<T>(weight);
    crew_.at(crew_.area.phases)[k] = phase;
  }

  /// A barrier.
  __device__ R sum_over_block(int turn, R part) const {
    part = sum_over_warp(part);
    if (cuda::lane_index() == 0) shared_.parts[turn][cuda::warp_index()] = part;
    __syncthreads();
    return sum_over_warp(
        cuda::lane_index() * cuda::kWarpSize < threads_ ? shared_.parts[turn][cuda::lane_index()] : 0);
  }

  /// Gives this thread's entry of A y. A barrier.
  __device__ T pass(int k) const {
    const int tallest = size_ - k / kStripColumns * kStripColumns;
#pragma unroll 1
    for (int height = cuda::warp_index() < warps_ ? tallest - cuda::warp_index() * kStripColumns : 0;
         height > 0; height -= warps_ * kStripColumns) {
      if (is_shared(height)) {
        pass_strip<1>(shared_strips_ + start_of(height), height);
      } else {
        pass_strip<sizeof(T) == 16 ? 1 : 2>(crew_.at(crew_.area.core) + start_of(height), height);
      }
    }
    __syncthreads();
    const int row = cuda::thread_index();
    const int parts = row >= k && row < size_ ? min(warps_, tallest / kStripColumns) : 0;
    T sum{};
#pragma unroll
    for (int part = 0; part < kMostWarps; ++part)
      sum = sum + (part < parts ? parts_[part * size_ + row] : T{});
#pragma unroll
    for (int part = 0; part < kMostWarps; ++part) {
      if (part < parts) parts_[part * size_ + row] = T{};
    }
    return sum;
  }

  /// Under the strip's top square, an entry also stands for its mirror image.
  template <int InFlight>
  __device__ void pass_strip(T* strip, int height) const {
    const int first = size_ - height;
    const int lane = cuda::lane_index();
    const T* const y = y_ + first;
    const T* const last_y = last_y_ + first;
    const T* const last_w = last_w_ + first;
    T* const part = parts_ + (cuda::warp_index() * size_ + first);
    T of_columns[kStripColumns][3];
    T dots[kStripColumns]{};
#pragma unroll
    for (int column = 0; column < kStripColumns; ++column) {
      of_columns[column][0] = last_y[column];
      of_columns[column][1] = last_w[column];
      of_columns[column][2] = y[column];
    }
#pragma unroll 1
    for (int top = lane; top < height; top += InFlight * cuda::kWarpSize) {
      T entries[InFlight][kStripColumns];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int row = top + i * cuda::kWarpSize < height ? top + i * cuda::kWarpSize : top;
#pragma unroll
        for (int column = 0; column < kStripColumns; ++column)
          entries[i][column] = strip[column * height + row];
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int row = top + i * cuda::kWarpSize;
        if (row >= height) break;
        const T of_row[3] = {last_y[row], last_w[row], row < kStripColumns ? T{} : y[row]};
        T sum = part[row];
#pragma unroll
        for (int column = 0; column < kStripColumns; ++column) {
          const T entry = reflected(entries[i][column], of_row[0], of_row[1], of_columns[column][0],
                                    of_columns[column][1]);
          strip[column * height + row] = entry;
          sum = add_product(sum, entry, of_columns[column][2]);
          dots[column] = add_product(dots[column], conjugate(entry), of_row[2]);
        }
        part[row] = sum;
      }
    }
    const T dot = sum_for_column(dots);
    if (lane < kStripColumns) part[lane] = part[lane] + dot;
    __syncwarp();
  }

  /// Gives lane i the warp's sum of dots[i % 4]. The first two exchanges halve what a lane keeps.
  static __device__ T sum_for_column(const T (&dots)[kStripColumns]) {
    static_assert(kStripColumns == 4);
    const auto keep = [](T lower, T upper, int bit) {
      const bool is_upper = (cuda::lane_index() & bit) != 0;
      return (is_upper ? upper : lower) + exchanged(is_upper ? lower : upper, bit);
    };
    T sum = keep(keep(dots[0], dots[1], 1), keep(dots[2], dots[3], 1), 2);
#pragma unroll
    for (int bit = kStripColumns; bit < cuda::kWarpSize; bit *= 2) sum = sum + exchanged(sum, bit);
    return sum;
  }

  static __device__ T exchanged(T x, int bit) {
    if constexpr (small::kIsComplex<T>) {
      return {__shfl_xor_sync(0xffffffffU, x.re, bit), __shfl_xor_sync(0xffffffffU, x.im, bit)};
    } else {
      return __shfl_xor_sync(0xffffffffU, x, bit);
    }
  }

  const Crew<T>& crew_;
  int threads_ = static_cast<int>(blockDim.x);
  int size_;   // with zeros up to a whole strip
  int warps_;  // of a pass
  int room_;   // for strips in shared memory
  SharedStorage<T>& shared_ = cuda::shared_storage<SharedStorage<T>>();
  T* y_ = reinterpret_cast<T*>(&shared_ + 1);
  T* last_y_ = y_ + size_;
  T* last_w_ = last_y_ + size_;
  T* parts_ = last_w_ + size_;
  T* shared_strips_ = y_ + vector_entries<T>(size_, threads_);
};

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    reduce_to_tridiagonal(const __grid_constant__ Call call, const __grid_constant__ Shares shares,
                          int shared_entries) {
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) { Reduction<T>(crew, shared_entries).run(); });
}

}  // namespace reduce_kernel
}  // namespace

void reduce(const Stages& stages) {
  using namespace reduce_kernel;
  const int size = round_up(stages.schedule.most_rank, kStripColumns);
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    const auto room =
        static_cast<int>((stages.device.shared_bytes_per_block - sizeof(SharedStorage<T>)) / sizeof(T));
    const auto wanted = [&](int threads) { return vector_entries<T>(size, threads) + strip_entries(size); };
    // Where there are enough matrices, and room for them, several share a multiprocessor's registers.
    const Shares& shares = stages.schedule.reflecting;
    int threads = kMostThreads;
    for (int together = 2;
         threads >= 2 * size && threads > 2 * cuda::kWarpSize && together * wanted(threads / 2) < room &&
         shares.blocks > std::int64_t{together} / 2 * stages.device.multiprocessors;
         together *= 2)
      threads /= 2;
    const int entries = std::min(wanted(threads), room);
    stages.launch_crews<reduce_to_tridiagonal<T>>(shares, threads,
                                                  sizeof(SharedStorage<T>) + sizeof(T) * entries, entries);
  });
}

}  // namespace nearlight::linalg::medium
