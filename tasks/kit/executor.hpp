// Plain loops, sums and matrix products for input makers, references and baselines. A file that uses them is
// written once and compiled twice: by the C++ compiler for the CPU, and by nvcc for the GPU.
#pragma once

#include "kit/entry.hpp"

#ifdef __CUDACC__
#include "kit/backend_cuda.cuh"
#else
#include "kit/backend_cpu.hpp"
#endif

namespace nearlight::kit {

template <typename Real, typename Term>
struct AddTerm {
  Term term;
#ifdef __CUDACC__
  __device__
#endif
      void operator()(Index i, Index j, Index k, Real* sum) const {
    *sum += term(i, j, k);
  }
};

template <typename Real>
struct AddPiece {
  Matrix<Real> pieces;
  NEARLIGHT_HOST_DEVICE void operator()(Index /*i*/, Index piece, Index k, Real* sum) const {
    *sum += pieces(piece, k);
  }
};

class Executor {
 public:
  /// Runs nothing, and only counts the workspace that a run would take.
  Executor() = default;
  explicit Executor(const nearlight_task_context& context) : context_(&context) {}

  [[nodiscard]] std::size_t workspace_bytes() const { return used_; }

  /// An uninitialised matrix in the workspace.
  template <typename T>
  Matrix<T> matrix(Index rows, Index columns) {
    constexpr Index kAlignment = 256;
    const std::size_t offset = used_;
    used_ += static_cast<std::size_t>(round_up(rows * columns * Index{sizeof(T)}, kAlignment));
    if (context_ == nullptr) return {nullptr, rows, columns};
    if (used_ > context_->workspace_bytes) throw InvalidArgument("the workspace is too small");
    return {reinterpret_cast<T*>(static_cast<char*>(context_->workspace) + offset), rows, columns};
  }

  /// body(i, j, k) over the whole extent, in any order.
  template <typename Body>
  void for_each(Extent extent, Body body) {
    if (context_ != nullptr) backend::for_each(context_->stream, extent, body);
  }

  /// sums[i, k] = Σ_j term(i, j, k).
  template <typename Real, typename Term>
  void sum(Real* sums, Extent extent, Term term) {
    sum_several<1>(sums, extent, AddTerm<Real, Term>{term});
  }

  /// sums[i, k, 0..Width) = the totals after add(i, j, k, totals) for every j.
  template <int Width, typename Real, typename Add>
  void sum_several(Real* sums, Extent extent, Add add) {
    const Index count = backend::pieces_of_sum(extent);
    const Matrix<Real> pieces = matrix<Real>(count > 1 ? count : 0, extent.outer * extent.inner * Width);
    if (context_ == nullptr) return;
    backend::sum_pieces<Width>(context_->stream, count > 1 ? pieces.data : sums, extent, count, add);
    if (count > 1)
      backend::sum_pieces<1>(context_->stream, sums, {1, count, pieces.columns}, 1, AddPiece<Real>{pieces});
  }

  /// product = left·right, with at most one of them transposed. Bfloat16 factors may give a float product.
  template <typename Product, typename T>
  void multiply(Matrix<Product> product, Matrix<T> left, Matrix<T> right,
                Transpose transpose = Transpose::neither) {
    if (context_ == nullptr) return;
    const harness::GemmOperand a{left.data, static_cast<int>(left.columns), transpose == Transpose::left};
    const harness::GemmOperand b{right.data, static_cast<int>(right.columns), transpose == Transpose::right};
    backend::multiply<T>(context_->stream, static_cast<int>(product.rows), static_cast<int>(product.columns),
                         static_cast<int>(a.transposed ? left.rows : left.columns), a, b, product.data);
  }

 private:
  const nearlight_task_context* context_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace nearlight::kit

/// Exports `compute(Executor&, TensorList inputs, TensorList outputs, const nearlight_task_context&)` under
/// the interface of nearlight/task.h. It also runs to count the workspace, so it touches tensors only through
/// the executor.
#define NEARLIGHT_EXPORT(compute)                                                                           \
  int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,               \
                         size_t output_count, const nearlight_task_context* context) {                      \
    return nearlight::kit::status_of(*context, [&] {                                                        \
      nearlight::kit::Executor run(*context);                                                               \
      compute(run, {inputs, input_count}, {outputs, output_count}, *context);                               \
    });                                                                                                     \
  }                                                                                                         \
  int nearlight_task_workspace(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,         \
                               size_t output_count, const nearlight_task_context* context, size_t* bytes) { \
    return nearlight::kit::status_of(*context, [&] {                                                        \
      nearlight::kit::Executor count;                                                                       \
      compute(count, {inputs, input_count}, {outputs, output_count}, *context);                             \
      *bytes = count.workspace_bytes();                                                                     \
    });                                                                                                     \
  }
