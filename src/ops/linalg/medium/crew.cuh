// A crew is the blocks of a launch that work on one matrix.
//
// Where they wait for each other, the launch is cooperative and has at least as many blocks as any crew. A
// block takes its places in the order of the tasks, so the first crew that has not finished is always all
// there.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/ptx/counter.cuh"
#include "ops/linalg/medium/medium.hpp"
#include "ops/linalg/search.cuh"
#include "ops/linalg/small/team.cuh"

namespace nearlight::linalg::medium {

using small::add_product;
using small::add_square;
using small::conjugate;
using small::is_finite;
using small::number;
using small::Range;
using small::Real;
using small::real_part;
using small::square;

struct Call {
  Method method;
  EqualFactorizations equal;
  std::int64_t area_elements;
  const Task* table;
  FactorizationOperands operands;
  Memory memory;
};

/// What the launchers of a call's stages take.
struct Stages {
  Job job;
  const Schedule& schedule;
  const DeviceProperties& device;
  StreamView stream;
  Call call;

  /// For a kernel whose blocks do not wait for each other.
  [[nodiscard]] cuda::Launch grid(const Shares& shares, int threads, std::size_t shared_bytes) const {
    constexpr std::int64_t kMostBlocks = 1 << 30;
    return {"linalg::factorize",        stream, std::min(shares.blocks, kMostBlocks), threads, shared_bytes,
            cuda::Start::after_previous};
  }

  template <auto Kernel>
  void launch(const Shares& shares, int threads, std::size_t shared_bytes = 0) const {
    if (shares.blocks > 0) cuda::launch<Kernel>(grid(shares, threads, shared_bytes), call, shares);
  }

  /// For one whose blocks do. A green context or MPS may give the stream only a part of the GPU, so a launch
  /// that does not fit is halved, and its crews with it.
  template <auto Kernel, class... More>
  void launch_crews(Shares shares, int threads, std::size_t shared_bytes, More... more) const {
    if (shares.blocks == 0) return;
    cuda::Launch how = grid(shares, threads, shared_bytes);
    how.most_shared_bytes = device.shared_bytes_per_block;
    if (shares.most == 1) return cuda::launch<Kernel>(how, call, shares, more...);
    cuda::configure_kernel<Kernel>(how);
    int resident = 0;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, Kernel, threads, shared_bytes),
               how.name);
    Call whole = call;
    std::array<void*, 2 + sizeof...(More)> arguments{&whole, &shares, &more...};
    for (int blocks = static_cast<int>(
             std::min<std::int64_t>(how.blocks, std::int64_t{resident} * device.multiprocessors));
         ; blocks /= 2) {
      shares.most = std::min(shares.most, blocks);
      const cudaError_t status = cudaLaunchCooperativeKernel(
          reinterpret_cast<const void*>(Kernel), dim3(blocks), dim3(threads), arguments.data(), shared_bytes,
          static_cast<cudaStream_t>(stream.handle));
      if (status != cudaErrorCooperativeLaunchTooLarge || blocks <= 1) return check_cuda(status, how.name);
      cudaGetLastError();
    }
  }
};

void reflect(const Stages& stages);
void reflect_held(const Stages& stages);
void reduce(const Stages& stages);
void merge(const Stages& stages);
void rotate(const Stages& stages);
void expand(const Stages& stages);
void expand_held(const Stages& stages);
void store(const Stages& stages);

/// A block's view of its crew and their matrix.
template <class Scalar>
struct Crew : Extents {
  using T = Scalar;
  using R = Real<T>;

  const Call& call;
  Factorization matrix;
  Area area;
  std::int64_t index;
  int member;
  int members;

  __device__ Crew(const Call& whole, const Task& task, std::int64_t number, int own, int all)
      : Extents(whole.method, task.matrix),
        call(whole),
        matrix(task.matrix),
        area(whole.method, sizeof(T), task.matrix, task.start),
        index(number),
        member(own),
        members(all) {}

  template <class Part = T>
  [[nodiscard]] __device__ Part* at(std::int64_t start) const {
    return reinterpret_cast<Part*>(static_cast<T*>(call.memory.areas) + start);
  }

  [[nodiscard]] __device__ Progress& progress() const { return call.memory.progress[index]; }

  [[nodiscard]] __device__ T input(int row, int column) const {
    return conjugate(static_cast<const T*>(call.operands.a)[small::offset_of(matrix.a, row, column)],
                     call.operands.conjugate_a);
  }
};

/// The power of two that brings a matrix into `Range`, given the `magnitude_bits` of its largest entry.
template <class R>
struct Scaling {
  static constexpr int kBitsOfNone = (Range<R>::kBias + Range<R>::kExponent) << Range<R>::kFractionBits;

  int exponent;

  __device__ explicit Scaling(int largest_bits)
      : exponent((largest_bits >> Range<R>::kFractionBits) - Range<R>::kBias - Range<R>::kExponent) {}

  [[nodiscard]] __device__ bool has_input() const {
    return exponent + Range<R>::kExponent <= Range<R>::kBias;
  }

  /// A matrix that is not finite goes through the kernels as zero.
  template <class T>
  __device__ T applied(T entry) const {
    return has_input() ? small::PowerOfTwo<R>(-exponent).times(entry) : T{};
  }

  template <class T>
  __device__ T undone(T entry) const {
    return small::PowerOfTwo<R>(exponent).times(entry);
  }
};

/// Every lane gets the same bits.
template <class T>
__device__ T sum_over_warp(T x) {
  if constexpr (small::kIsComplex<T>) return {sum_over_warp(x.re), sum_over_warp(x.im)};
#if __CUDA_ARCH__ == 900  // on many other GPUs, float64's tensor cores are slow
  if constexpr (std::is_same_v<T, double>) {
    // Ones times the lanes' values give the sums of four, and those times ones the total.
    double fours[2]{};
    double total[2]{};
    ptx::multiply_add(fours, 1, x);
    ptx::multiply_add(total, fours[0] + fours[1], 1);
    return total[0];
  }
#endif
  return small::sum_over_group<cuda::kWarpSize>(x);
}

/// The reflector I − weight · y yᴴ for an x with this first entry and squared norm. Below its diagonal entry,
/// y is x / ‖x‖. For an x that is next to zero, y is zero.
template <class T>
struct Reflection {
  bool exists;
  Real<T> inverse_norm;
  Real<T> weight;
  T diagonal;
  T turn;  ///< D's entry

  __device__ Reflection(T head, Real<T> squares)
      : exists(squares >= Range<Real<T>>::kLeastReflected),
        inverse_norm(exists ? small::inverse_root(squares) : 0) {
    const T phase = small::phase_of(head);
    const Real<T> length = 1 + real_part(conjugate(phase) * head) * inverse_norm;
    weight = small::reciprocal(length);
    diagonal = exists ? phase * length : T{};
    turn = exists ? -phase : number<T>(1);
  }
};

/// Calls `work` with each crew that this block is in.
template <class T, class Work>
__device__ void for_each_crew(const Call& call, const Shares& shares, const Work& work) {
#pragma unroll 1
  for (std::int64_t place = blockIdx.x; place < shares.blocks; place += gridDim.x) {
    const bool is_equal = call.table == nullptr;
    const std::int64_t index =
        is_equal ? place / shares.each : run_at(shares.firsts, call.equal.count, place);
    const std::int64_t first = is_equal ? index * shares.each : shares.firsts[index];
    const int members =
        min(static_cast<int>(is_equal ? shares.each : shares.firsts[index + 1] - first), shares.most);
    if (place - first >= members) continue;
    const Task task = is_equal ? Task{nth(call.equal, index), index * call.area_elements} : call.table[index];
    work(Crew<T>(call, task, index, static_cast<int>(place - first), members));
    __syncthreads();
  }
}

/// A barrier for all of a crew's threads, after which they see what any of them wrote before it.
class Meeting {
 public:
  __device__ Meeting(unsigned* arrivals, int members) : arrivals_(arrivals), members_(members) {}

  __device__ void hold() {
    __syncthreads();
    if (members_ == 1) return;
    expected_ += members_;
    if (threadIdx.x == 0) {
      ptx::count_and_release(arrivals_);
      while (ptx::read_and_acquire(arrivals_) < expected_) {
      }
    }
    __syncthreads();
  }

 private:
  unsigned* arrivals_;
  unsigned members_;
  unsigned expected_ = 0;
};

/// Calls `put(row, column, get(row, column))` on the walk's entries, with several loads in flight.
template <class Get, class Put>
__device__ void move_entries(small::EntryWalk walk, const Get& get, const Put& put) {
  constexpr int kInFlight = 4;
#pragma unroll 1
  while (walk.inside()) {
    decltype(get(0, 0)) values[kInFlight];
    int rows[kInFlight];
    int columns[kInFlight];
    bool is_inside[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, walk.advance()) {
      is_inside[i] = walk.inside();
      // Past the end it reads the first entry again, since a branch would make the loads wait for each other.
      rows[i] = i == 0 || is_inside[i] ? walk.row() : rows[0];
      columns[i] = i == 0 || is_inside[i] ? walk.column() : columns[0];
      values[i] = get(rows[i], columns[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (is_inside[i]) put(rows[i], columns[i], values[i]);
    }
  }
}

__device__ inline small::EntryWalk block_walk(int rows, int columns, bool down_columns) {
  return {cuda::thread_index(), static_cast<int>(blockDim.x), rows, columns, down_columns};
}

template <class T>
__device__ small::EntryWalk crew_walk(const Crew<T>& crew, int rows, int columns, bool down_columns) {
  const int threads = static_cast<int>(blockDim.x);
  return {crew.member * threads + cuda::thread_index(), crew.members * threads, rows, columns, down_columns};
}

}  // namespace nearlight::linalg::medium
