// Batched matrix products, factorizations and solvers, in float32, float64, complex64 and complex128.
//
// A batch is equal (one array [..., m, n] with any strides), a list of separate matrices, or blocks at
// offsets in a buffer, for which a plan is made once. With k = min(m, n):
//
//   matmul       C = alpha · A B + beta · C   at beta = 0, C is not read
//   qr           A = Q R                      Q is m × k; R is k × n, its diagonal real and not negative
//   svd          A = U diag(S) Vh             U is m × k and Vh is k × n; S is real and descends
//   svdvals      S alone
//   qr_complete  A = Q R                      Q is m × m and R is m × n
//   svd_full     A = U diag(S) Vh             U is m × m and Vh is n × n
//   cholesky     A = L Lᴴ                     L is lower triangular; only A's lower triangle is read
//   eigh         A = V diag(W) Vᴴ             W is real and ascends; only A's lower triangle is read
//   eigvalsh     W alone
//   polar        A = U H                      U is m × n; H is n × n, Hermitian and positive semidefinite
//   solve        A X = B, or X A = B          solve_triangular reads one triangle of A
//
// In each column of the SVD's U and of eigh's V, the first entry of the largest magnitude is real and
// positive. So it is in the columns of Q and the rows of Vh after the k-th.
//
// Results overlap neither each other nor an input. A call runs on the context's stream and, with no matrix
// over 512 × 512, does not wait for the device. Without a workspace in the context, it takes what it needs
// from the stream-ordered pool. Everything may be called from several threads at once.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "nearlight/device.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::linalg {

/// How an input is read. Nothing is copied for it.
enum class Op : std::uint8_t { none, transpose, conjugate, adjoint };

/// A factorization or a solver. Its results come in the order of the function that has its name.
enum class Method : std::uint8_t {
  qr,
  svd,
  svdvals,
  cholesky,
  eigh,
  eigvalsh,
  polar,
  qr_complete,
  svd_full,
  solve,
  solve_triangular,
};

/// How the work on one matrix ended. Later releases may add values; any but `ok` is a failure, and
/// makes all of that matrix's results NaN.
enum class Status : std::int32_t {
  ok = 0,
  not_finite = 1,  ///< it holds NaN or Inf, or a result overflows
  not_converged = 2,
  not_positive_definite = 3,
  singular = 4,  ///< a pivot is zero
};

using Indices = std::span<const std::int64_t>;

struct MatmulOptions {
  Op op_a = Op::none;
  Op op_b = Op::none;
  std::complex<double> alpha = 1;  ///< real for a real dtype, like beta
  std::complex<double> beta = 0;
  /// For lists: the entry of c that each product goes into. Those that share one add up in their order.
  std::optional<Indices> into{};
};

struct FactorOptions {
  Op op = Op::none;
  std::optional<TensorView> status{};  ///< result: a Status for each matrix; contiguous int32, on a's device
};

struct SolveOptions {
  bool upper = false;          ///< for solve_triangular: which triangle of op_a(A) is read
  bool left = true;            ///< A X = B, or else X A = B
  bool unitriangular = false;  ///< for solve_triangular: the diagonal is not read, and counts as ones
  Op op_a = Op::none;
  Op op_b = Op::none;
  std::optional<TensorView> status{};  ///< result: a Status for each matrix of x
};

// Equal batches. The batch axes of a and b broadcast to those of c or x. The last axis of values, such as s,
// is contiguous. If matmul's a or b has one axis, it is a row or a column, and c lacks that axis.

void matmul(const TensorView& a, const TensorView& b, const TensorView& c, const Context& context = {},
            const MatmulOptions& options = {});
void factorize(Method method, const TensorView& a, std::span<const TensorView> results,
               const Context& context = {}, const FactorOptions& options = {});
void solve(Method method, const TensorView& a, const TensorView& b, const TensorView& x,
           const Context& context = {}, const SolveOptions& options = {});

/// The workspace that an equal batch needs; matmul and the solvers need none. `a` may come without memory.
std::size_t factorize_workspace_bytes(Method method, const TensorView& a, Op op = Op::none);

// Lists of matrices of any sizes, of one dtype and on one device. Each call plans anew, with memory from the
// pool, so it cannot be captured in a CUDA graph.

using Matrices = std::span<const TensorView>;

void matmul(Matrices a, Matrices b, Matrices c, StreamView stream = {}, const MatmulOptions& options = {});
void factorize(Method method, Matrices a, std::span<const Matrices> results, StreamView stream = {},
               const FactorOptions& options = {});
void solve(Method method, Matrices a, Matrices b, Matrices x, StreamView stream = {},
           const SolveOptions& options = {});

// Blocks in buffers. A buffer is a contiguous array, of any shape, that holds all of an operand's blocks.

/// Entry (i, j) is element `offset + i · row_stride + j · column_stride` of the buffer.
struct Block {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t offset = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

using Blocks = std::span<const Block>;

struct Shape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

enum class Order : std::uint8_t { column_major, row_major };

/// Dense blocks of these shapes, one after another.
std::vector<Block> packed(std::span<const Shape> shapes, Order order = Order::column_major);

/// The fewest elements that a buffer with these blocks can have.
std::int64_t buffer_elements(Blocks blocks);

namespace detail {
class ProductPlan;
class FactorSchedule;
class SystemPlan;
class TruncationPlan;
class SumPlan;
}  // namespace detail

// A plan checks and sorts its blocks once, and keeps their table on the device. It holds no data, so it runs
// on any buffers and streams, also at the same time, and its copies share the table. Making one waits
// only for that table's copy. Destroying its last copy waits for the device now and then.

/// c[i] = alpha · op_a(a[i]) · op_b(b[i]) + beta · c[i].
class MatmulPlan {
 public:
  MatmulPlan(Device device, DType dtype, Blocks a, Blocks b, Blocks c, Op op_a = Op::none,
             Op op_b = Op::none);
  /// Product i goes into c[into[i]], and those that share a block add up in their order. A block that none
  /// names is only scaled by beta.
  MatmulPlan(Device device, DType dtype, Blocks a, Blocks b, Blocks c, Indices into, Op op_a = Op::none,
             Op op_b = Op::none);

  void run(const TensorView& a, const TensorView& b, const TensorView& c, const Context& context = {},
           std::complex<double> alpha = 1, std::complex<double> beta = 0) const;

 private:
  std::shared_ptr<const detail::ProductPlan> plan_;
};

/// `factors` has the blocks of each result that is a matrix. The blocks' values, such as the SVD's s, follow
/// one another in their buffer.
class FactorPlan {
 public:
  FactorPlan(Method method, Device device, DType dtype, Blocks a, std::span<const Blocks> factors,
             Op op = Op::none);

  [[nodiscard]] Method method() const;
  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const TensorView& a, std::span<const TensorView> results, const Context& context = {},
           const std::optional<TensorView>& status = {}) const;

 private:
  std::shared_ptr<const detail::FactorSchedule> plan_;
};

/// The status is an argument of `run`, so `options` must have none.
class SolvePlan {
 public:
  SolvePlan(Method method, Device device, DType dtype, Blocks a, Blocks b, Blocks x,
            const SolveOptions& options = {});

  void run(const TensorView& a, const TensorView& b, const TensorView& x, const Context& context = {},
           const std::optional<TensorView>& status = {}) const;

 private:
  std::shared_ptr<const detail::SystemPlan> plan_;
};

// Truncation across blocks. Of all the singular values in a group of blocks, the largest are kept. `groups`
// has each block's group, a number below the count of blocks; if it is empty, all are in group 0.
// `discarded` is real and contiguous, and gets each group's dropped share of Σ s², or NaN if a block failed.

struct Truncation {
  std::int64_t max_rank = std::numeric_limits<std::int64_t>::max();  ///< the most values that a group keeps
  double max_discarded = 0;  ///< it keeps no more than it takes to drop at most this share
  /// Neighbouring values tie if they differ by at most this share of the larger, plus 256 of its ulps and 32
  /// of the group's largest. A multiplet of such values is kept whole or not at all.
  double tolerance = 0;
};

/// How many of each block's singular values `s` are kept; all, if they are NaN. It waits for the stream.
std::vector<std::int64_t> kept_ranks(Matrices s, const TensorView& discarded, const Truncation& truncation,
                                     StreamView stream = {}, Indices groups = {});

/// A truncated SVD whose results have fixed shapes, so that nothing waits. A block's capacity is the count of
/// columns of its u, at most k. Past its rank, its vectors and values are zero. A multiplet that would
/// exceed a capacity is dropped.
class TruncatedSvdPlan {
 public:
  TruncatedSvdPlan(Device device, DType dtype, Blocks a, Blocks u, Blocks vh, const Truncation& truncation,
                   Indices groups = {}, Op op = Op::none);

  [[nodiscard]] std::size_t workspace_bytes() const;
  /// `s` has each block's capacity of values, one block after another. `ranks` has an int32 for each block.
  void run(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
           const TensorView& discarded, const TensorView& ranks, const Context& context = {},
           const std::optional<TensorView>& status = {}) const;

 private:
  std::shared_ptr<const detail::TruncationPlan> plan_;
};

// Scaling, adding and permuting: out[j] = beta · out[j] + the terms that go into j, in their order. At
// beta = 0, out is not read.

/// factor · diag(row) · source · diag(column). The source has any rank and strides: its first axes count
/// the rows of out[into] and the others its columns, the last axis fastest. The two vectors are real.
struct Term {
  TensorView source{};
  std::int64_t into = 0;
  std::complex<double> factor = 1;
  bool conjugate = false;  ///< the source
  std::optional<TensorView> row{};
  std::optional<TensorView> column{};
};

void combine(std::span<const Term> terms, Matrices out, StreamView stream = {},
             std::complex<double> beta = 0);

/// A Term whose arrays lie at offsets in the buffers `source`, `rows` and `columns`.
struct BlockTerm {
  Dims shape{};
  Dims strides{};
  std::int64_t offset = 0;
  std::int64_t into = 0;
  std::complex<double> factor = 1;
  bool conjugate = false;
  std::optional<std::int64_t> row{};
  std::optional<std::int64_t> column{};
};

struct CombineOptions {
  std::optional<TensorView> rows{};
  std::optional<TensorView> columns{};
  std::complex<double> beta = 0;
};

class CombinePlan {
 public:
  CombinePlan(Device device, DType dtype, std::span<const BlockTerm> terms, Blocks out);

  void run(const TensorView& source, const TensorView& out, const Context& context = {},
           const CombineOptions& options = {}) const;

 private:
  std::shared_ptr<const detail::SumPlan> plan_;
};

// The methods by name. For a plan without a name here, give FactorPlan or SolvePlan the Method.

inline void qr(const TensorView& a, const TensorView& q, const TensorView& r, const Context& context = {},
               const FactorOptions& options = {}) {
  factorize(Method::qr, a, std::array{q, r}, context, options);
}
inline void qr(Matrices a, Matrices q, Matrices r, StreamView stream = {},
               const FactorOptions& options = {}) {
  factorize(Method::qr, a, std::array{q, r}, stream, options);
}
inline std::size_t qr_workspace_bytes(const TensorView& a, Op op = Op::none) {
  return factorize_workspace_bytes(Method::qr, a, op);
}

struct QrPlan : FactorPlan {
  QrPlan(Device device, DType dtype, Blocks a, Blocks q, Blocks r, Op op = Op::none)
      : FactorPlan(Method::qr, device, dtype, a, std::array{q, r}, op) {}

  void run(const TensorView& a, const TensorView& q, const TensorView& r, const Context& context = {},
           const std::optional<TensorView>& status = {}) const {
    FactorPlan::run(a, std::array{q, r}, context, status);
  }
};

inline void svd(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
                const Context& context = {}, const FactorOptions& options = {}) {
  factorize(Method::svd, a, std::array{u, s, vh}, context, options);
}
inline void svd(Matrices a, Matrices u, Matrices s, Matrices vh, StreamView stream = {},
                const FactorOptions& options = {}) {
  factorize(Method::svd, a, std::array{u, s, vh}, stream, options);
}
inline std::size_t svd_workspace_bytes(const TensorView& a, Op op = Op::none) {
  return factorize_workspace_bytes(Method::svd, a, op);
}

struct SvdPlan : FactorPlan {
  SvdPlan(Device device, DType dtype, Blocks a, Blocks u, Blocks vh, Op op = Op::none)
      : FactorPlan(Method::svd, device, dtype, a, std::array{u, vh}, op) {}

  void run(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
           const Context& context = {}, const std::optional<TensorView>& status = {}) const {
    FactorPlan::run(a, std::array{u, s, vh}, context, status);
  }
};

inline void svdvals(const TensorView& a, const TensorView& s, const Context& context = {},
                    const FactorOptions& options = {}) {
  factorize(Method::svdvals, a, {&s, 1}, context, options);
}
inline void svdvals(Matrices a, Matrices s, StreamView stream = {}, const FactorOptions& options = {}) {
  factorize(Method::svdvals, a, {&s, 1}, stream, options);
}
inline std::size_t svdvals_workspace_bytes(const TensorView& a, Op op = Op::none) {
  return factorize_workspace_bytes(Method::svdvals, a, op);
}

struct SvdvalsPlan : FactorPlan {
  SvdvalsPlan(Device device, DType dtype, Blocks a) : FactorPlan(Method::svdvals, device, dtype, a, {}) {}

  void run(const TensorView& a, const TensorView& s, const Context& context = {},
           const std::optional<TensorView>& status = {}) const {
    FactorPlan::run(a, {&s, 1}, context, status);
  }
};

inline void cholesky(const TensorView& a, const TensorView& l, const Context& context = {},
                     const FactorOptions& options = {}) {
  factorize(Method::cholesky, a, {&l, 1}, context, options);
}
inline void cholesky(Matrices a, Matrices l, StreamView stream = {}, const FactorOptions& options = {}) {
  factorize(Method::cholesky, a, {&l, 1}, stream, options);
}

struct CholeskyPlan : FactorPlan {
  CholeskyPlan(Device device, DType dtype, Blocks a, Blocks l, Op op = Op::none)
      : FactorPlan(Method::cholesky, device, dtype, a, {&l, 1}, op) {}

  void run(const TensorView& a, const TensorView& l, const Context& context = {},
           const std::optional<TensorView>& status = {}) const {
    FactorPlan::run(a, {&l, 1}, context, status);
  }
};

inline void eigh(const TensorView& a, const TensorView& w, const TensorView& v, const Context& context = {},
                 const FactorOptions& options = {}) {
  factorize(Method::eigh, a, std::array{w, v}, context, options);
}
inline void eigh(Matrices a, Matrices w, Matrices v, StreamView stream = {},
                 const FactorOptions& options = {}) {
  factorize(Method::eigh, a, std::array{w, v}, stream, options);
}

inline void eigvalsh(const TensorView& a, const TensorView& w, const Context& context = {},
                     const FactorOptions& options = {}) {
  factorize(Method::eigvalsh, a, {&w, 1}, context, options);
}
inline void eigvalsh(Matrices a, Matrices w, StreamView stream = {}, const FactorOptions& options = {}) {
  factorize(Method::eigvalsh, a, {&w, 1}, stream, options);
}

inline void polar(const TensorView& a, const TensorView& u, const TensorView& h, const Context& context = {},
                  const FactorOptions& options = {}) {
  factorize(Method::polar, a, std::array{u, h}, context, options);
}
inline void polar(Matrices a, Matrices u, Matrices h, StreamView stream = {},
                  const FactorOptions& options = {}) {
  factorize(Method::polar, a, std::array{u, h}, stream, options);
}

inline void qr_complete(const TensorView& a, const TensorView& q, const TensorView& r,
                        const Context& context = {}, const FactorOptions& options = {}) {
  factorize(Method::qr_complete, a, std::array{q, r}, context, options);
}
inline void qr_complete(Matrices a, Matrices q, Matrices r, StreamView stream = {},
                        const FactorOptions& options = {}) {
  factorize(Method::qr_complete, a, std::array{q, r}, stream, options);
}

inline void svd_full(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
                     const Context& context = {}, const FactorOptions& options = {}) {
  factorize(Method::svd_full, a, std::array{u, s, vh}, context, options);
}
inline void svd_full(Matrices a, Matrices u, Matrices s, Matrices vh, StreamView stream = {},
                     const FactorOptions& options = {}) {
  factorize(Method::svd_full, a, std::array{u, s, vh}, stream, options);
}

inline void solve(const TensorView& a, const TensorView& b, const TensorView& x, const Context& context = {},
                  const SolveOptions& options = {}) {
  solve(Method::solve, a, b, x, context, options);
}
inline void solve(Matrices a, Matrices b, Matrices x, StreamView stream = {},
                  const SolveOptions& options = {}) {
  solve(Method::solve, a, b, x, stream, options);
}

inline void solve_triangular(const TensorView& a, const TensorView& b, const TensorView& x,
                             const Context& context = {}, const SolveOptions& options = {}) {
  solve(Method::solve_triangular, a, b, x, context, options);
}
inline void solve_triangular(Matrices a, Matrices b, Matrices x, StreamView stream = {},
                             const SolveOptions& options = {}) {
  solve(Method::solve_triangular, a, b, x, stream, options);
}

/// `svd`, and then `kept_ranks`: the truncated factors are the first ranks[i] of the vectors and values.
inline std::vector<std::int64_t> truncated_svd(Matrices a, Matrices u, Matrices s, Matrices vh,
                                               const TensorView& discarded, const Truncation& truncation,
                                               StreamView stream = {}, Indices groups = {}) {
  svd(a, u, s, vh, stream);
  return kept_ranks(s, discarded, truncation, stream, groups);
}

}  // namespace nearlight::linalg
