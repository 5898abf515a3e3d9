// The eigenvalues and eigenvectors of a tridiagonal matrix by divide and conquer, T = Z diag(w) Zᵀ, in one
// block. It works in float64 for every dtype.
//
// Without its couplings T is diagonal. Each round puts back those between pairs of neighbouring parts, which
// so double in size. In the parts' eigenvectors, a coupling is a change of rank one, diag(d) + ρ z zᵀ.
// Entries of z that are negligible, or that a rotation makes so, keep their values and vectors. The others
// give a secular equation. As Gu and Eisenstat showed, the vectors U are orthogonal if they come from the z
// for which the computed roots are exact. Then Z becomes Z U. A thread takes a value, and a warp a tile of
// that product.

#include "ops/linalg/medium/crew.cuh"
#include "ops/linalg/medium/secular.cuh"

namespace nearlight::linalg::medium {
namespace {
namespace merge_kernel {

/// Beside T's largest entry, which is scaled to between 1 and 2.
constexpr double kNegligible = 4 * kRoundoff;
constexpr int kTile = 32;

/// It has moved one old vector's weight to another's.
struct Rotation {
  double cosine;
  double sine;
  int from;
  int to;
};

struct Counts {
  int roots;
  int rotations;
};

/// Each pair of parts has the entries of its own rows. Its new vectors are those of the roots, then the
/// others.
struct SharedStorage {
  Pole sorted[kLargestRank];
  Pole poles[kLargestRank];
  Root roots[kLargestRank];
  Rotation rotations[kLargestRank];
  double values[kLargestRank];
  double couplings[kLargestRank];  // to the row before
  double inverse_norms[kLargestRank];
  int order[kLargestRank];    // the old vectors, by their values
  int sources[kLargestRank];  // the old vector of each pole, and then those that stay
  Counts counts[kLargestRank / 2];
  int largest_bits;
};

/// Where this thread's value goes if those from `first` to `end` are sorted.
__device__ int place_among(const double* values, int first, int end) {
  const int own = cuda::thread_index();
  const double value = values[own];
  int place = first;
#pragma unroll 4
  for (int other = first; other < end; ++other)
    place += (other < own ? values[other] <= value : values[other] < value) ? 1 : 0;
  return place;
}

/// One round. Z is column-major and U row-major, and of both only the parts' own squares are set.
class Merge {
 public:
  __device__ Merge(int size, int half)
      : size_(size),
        half_(half),
        first_(own_ & -(2 * half)),
        end_(own_ < size ? min(first_ + 2 * half, size) : first_),
        rho_(first_ + half < end_ ? 2 * shared_.couplings[first_ + half] : 0) {}

  /// Leaves U's columns unscaled.
  __device__ void find_vectors(const double* z, double* u) const {
    const bool works = own_ < size_;
    if (works) sort(z);
    __syncthreads();
    if (works && own_ == first_) deflate();
    __syncthreads();
    const Counts counts = works ? shared_.counts[first_ / 2] : Counts{};
    const int roots_end = first_ + counts.roots;
    if (own_ < roots_end)
      shared_.roots[own_] = SecularEquation{shared_.poles + first_, counts.roots, rho_}.root(own_ - first_);
    __syncthreads();
    if (own_ < roots_end) shared_.poles[own_].weight = exact_weight(roots_end);
    __syncthreads();
    if (works) store_vector(u + own_, roots_end, counts.rotations);
    __syncthreads();
  }

  /// The values need only each part's first and last row.
  __device__ void multiply(double* product, const double* z, const double* u, bool all_rows) const {
    const int width = max(2 * half_, kTile);
    const int row_tiles = ceil_div(size_, kTile);
#pragma unroll 1
    for (int tile = cuda::warp_index(); tile < row_tiles * (width / kTile);
         tile += static_cast<int>(blockDim.x) / cuda::kWarpSize) {
      const int top = tile % row_tiles * kTile;
      const int left = (top & -width) + tile / row_tiles * kTile;
      const bool is_wanted = all_rows || top % width == 0 || (top + kTile) % width == 0;
      if (is_wanted && left < size_) multiply_tile(product, z, u, top, left);
    }
    __syncthreads();
  }

 private:
  __device__ void sort(const double* z) const {
    constexpr double kRootOfAHalf = 0.70710678118654752;
    const int middle = first_ + half_;
    const double weight = middle < end_ ? z[(own_ < middle ? middle - 1 : middle) + own_ * size_] : 0;
    const int place = place_among(shared_.values, first_, end_);
    shared_.sorted[place] = {shared_.values[own_], weight * kRootOfAHalf};
    shared_.order[place] = own_;
  }

  /// A pole that is too near the next one gives that its weight.
  __device__ void deflate() const {
    int poles_end = first_;
    int first_kept = end_;
    int rotations = 0;
    const auto keep = [&](int source, double value) {
      shared_.sources[--first_kept] = source;
      shared_.values[first_kept] = value;
    };
    Pole last{};
    int last_source = 0;
#pragma unroll 1
    for (int i = first_; i < end_; ++i) {
      Pole pole = shared_.sorted[i];
      const int source = shared_.order[i];
      if (rho_ * fabs(pole.weight) <= kNegligible) {
        keep(source, pole.place);
        continue;
      }
      const double gap = pole.place - last.place;
      const double squares = add_square(square(last.weight), pole.weight);
      if (poles_end > first_ && fabs(gap * last.weight * pole.weight) <= kNegligible * squares) {
        const double inverse = small::inverse_root(squares);
        const Rotation rotation{pole.weight * inverse, -last.weight * inverse, last_source, source};
        shared_.rotations[first_ + rotations++] = rotation;
        keep(last_source, last.place + square(rotation.sine) * gap);
        pole = {fmax(last.place, pole.place - square(rotation.sine) * gap), squares * inverse};
        --poles_end;
      }
      shared_.poles[poles_end] = last = pole;
      shared_.sources[poles_end++] = last_source = source;
    }
    shared_.counts[first_ / 2] = {poles_end - first_, rotations};
  }

  /// Up to a factor that all poles share.
  [[nodiscard]] __device__ double exact_weight(int roots_end) const {
    const Pole pole = shared_.poles[own_];
    double product = 1;
#pragma unroll 4
    for (int other = first_; other < roots_end; ++other) {
      const double gap = other == own_ ? 1 : pole.place - shared_.poles[other].place;
      product *= shared_.roots[other].distance_to(pole.place) * small::reciprocal(gap);
    }
    return copysign(sqrt(fabs(product)), pole.weight);
  }

  __device__ void store_vector(double* column, int roots_end, int rotations) const {
    const bool is_root = own_ < roots_end;
    const Root root = is_root ? shared_.roots[own_] : Root{};
    double squares = is_root ? 0 : 1;
#pragma unroll 4
    for (int i = first_; i < roots_end; ++i) {
      const Pole pole = shared_.poles[i];
      const double entry = is_root ? pole.weight * small::reciprocal(root.distance_to(pole.place)) : 0;
      squares = add_square(squares, entry);
      column[shared_.sources[i] * size_] = entry;
    }
    for (int i = roots_end; i < end_; ++i) column[shared_.sources[i] * size_] = i == own_ ? 1 : 0;
#pragma unroll 1
    for (int i = first_ + rotations - 1; i >= first_; --i) {
      const Rotation rotation = shared_.rotations[i];
      const double from = column[rotation.from * size_];
      const double to = column[rotation.to * size_];
      column[rotation.from * size_] = rotation.cosine * from - rotation.sine * to;
      column[rotation.to * size_] = rotation.cosine * to + rotation.sine * from;
    }
    shared_.inverse_norms[own_] = is_root ? small::inverse_root(squares) : 1;
    if (is_root) shared_.values[own_] = root.origin + root.offset;
  }

  __device__ void multiply_tile(double* product, const double* z, const double* u, int top, int left) const {
    constexpr int kEights = kTile / 8;
    const int group = cuda::lane_index() / 4;
    const int quarter = cuda::lane_index() % 4;
    const int depth = max(half_, kTile);
    const int first = top & -depth;
    const auto is_set = [&](int one, int other, int part) {
      return (one ^ other) < part && max(one, other) < size_;
    };
    double sums[kEights / 2][kEights][4]{};
#pragma unroll 2
    for (int start = first; start < min(first + depth, size_); start += 4) {
      const int k = start + quarter;
      double of_z[kEights];
      double of_u[kEights];
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const int row = top + 8 * i + group;
        const int column = left + 8 * i + group;
        of_z[i] = is_set(row, k, half_) ? z[row + k * size_] : 0;
        of_u[i] = is_set(k, column, 2 * half_) ? u[k * size_ + column] : 0;
      }
#pragma unroll
      for (int i = 0; i < kEights / 2; ++i) {
#pragma unroll
        for (int j = 0; j < kEights; ++j)
          ptx::multiply_add(sums[i][j], of_z[2 * i], of_z[2 * i + 1], of_u[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2 * kEights; ++j) {
      const int column = left + 8 * (j / 2) + 2 * quarter + j % 2;
      if (column >= size_) continue;
      const double inverse_norm = shared_.inverse_norms[column];
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const int row = top + 8 * i + group;
        if (row < size_) product[row + column * size_] = sums[i / 2][j / 2][i % 2 * 2 + j % 2] * inverse_norm;
      }
    }
  }

  SharedStorage& shared_ = cuda::shared_storage<SharedStorage>();
  int own_ = cuda::thread_index();
  int size_;
  int half_;   // rows of a part
  int first_;  // of this thread's pair
  int end_;
  double rho_;
};

struct Spectrum {
  double value;     ///< this thread's, in ascending order
  const double* z;  ///< `order` names each value's column
};

/// A thread brings its row's entries of T. There is room for three squares.
__device__ __noinline__ Spectrum diagonalize(int size, double diagonal, double coupling, double* room,
                                             bool with_vectors) {
  SharedStorage& shared = cuda::shared_storage<SharedStorage>();
  const int row = cuda::thread_index();
  double* z = room;
  double* next = z + size * size;
  double* const u = next + size * size;
  if (row == 0) shared.largest_bits = 0;
  __syncthreads();
  atomicMax(&shared.largest_bits, max(small::magnitude_bits(diagonal), small::magnitude_bits(coupling)));
  __syncthreads();
  const int exponent = small::exponent_of_bits<double>(shared.largest_bits);
  const small::PowerOfTwo<double> scale(-exponent);
  shared.couplings[row] = scale.times(coupling);
  __syncthreads();
  if (row < size) {
    shared.values[row] =
        scale.times(diagonal) - shared.couplings[row] - (row + 1 < size ? shared.couplings[row + 1] : 0);
    z[row + row * size] = 1;
  }
  __syncthreads();
#pragma unroll 1
  for (int half = 1; half < size; half *= 2) {
    const Merge merge(size, half);
    merge.find_vectors(z, u);
    merge.multiply(next, z, u, with_vectors);
    double* const spare = z;
    z = next;
    next = spare;
  }
  if (row < size) shared.order[place_among(shared.values, 0, size)] = row;
  __syncthreads();
  return {row < size ? small::PowerOfTwo<double>(exponent).times(shared.values[shared.order[row]]) : 0, z};
}

template <class T>
__global__ void __launch_bounds__(kLargestRank)
    merge_spectra(const __grid_constant__ Call call, const __grid_constant__ Shares shares) {
  using R = Real<T>;
  for_each_crew<T>(call, shares, [&](const Crew<T>& crew) {
    const int size = crew.rank;
    const int own = cuda::thread_index();
    const R* const t = crew.template at<R>(crew.area.tridiagonal);
    const Spectrum found =
        diagonalize(size, own < size ? t[own] : 0, own > 0 && own < size ? t[size + own - 1] : 0,
                    crew.template at<double>(crew.area.core), has_vectors(call.method));
    if (own < size) crew.template at<R>(crew.area.values)[own] = static_cast<R>(found.value);
    if (own == 0) call.memory.core_status[crew.index] = kStatusOk;
    if (!has_vectors(call.method)) return;
    const int* const order = cuda::shared_storage<SharedStorage>().order;
    move_entries(
        block_walk(size, size, true),
        [&](int row, int column) { return found.z[row + order[column] * size]; },
        [&](int row, int column, double entry) {
          crew.at(crew.area.left)[row + column * size] = number<T>(static_cast<R>(entry));
        });
  });
}

}  // namespace merge_kernel
}  // namespace

void merge(const Stages& stages) {
  using namespace merge_kernel;
  const Shares& shares = stages.schedule.reflecting;
  // Further warps speed up only the products, so they give way to other matrices.
  const int threads = shares.blocks > stages.device.multiprocessors
                          ? round_up(stages.schedule.most_rank, cuda::kWarpSize)
                          : kLargestRank;
  small::with_scalar(stages.job.dtype, [&]<class T>(T) {
    stages.launch<merge_spectra<T>>(shares, threads, sizeof(SharedStorage));
  });
}

}  // namespace nearlight::linalg::medium
