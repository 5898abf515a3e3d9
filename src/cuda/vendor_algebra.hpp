// cuBLAS's products and cuSOLVER's factorizations, as they are, in float32, float64, complex64 and
// complex128. Matrices are column-major. A handle belongs to the GPU that was current when it was made, and
// to one thread at a time. It is never destroyed, since the driver may be gone by the time that statics are.
#pragma once

#include <cublas_v2.h>
#include <cusolverDn.h>

#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <string>

#include "cuda/toolkit_library.hpp"
#include "nearlight/device.hpp"
#include "nearlight/dtype.hpp"

namespace nearlight::cuda {
namespace vendor_detail {

/// Becomes a pointer to whichever element type a routine takes.
struct Untyped {
  const void* address;

  template <class T>
  operator T*() const {
    return static_cast<T*>(const_cast<void*>(address));
  }
};

template <class Status>
void check(Status status, const std::string& routine) {
  static_assert(CUBLAS_STATUS_ALLOC_FAILED == 3 && CUSOLVER_STATUS_ALLOC_FAILED == 2);
  const int code = static_cast<int>(status);
  if (code == 0) return;
  if (code == (std::is_same_v<Status, cublasStatus_t> ? 3 : 2))
    throw OutOfMemory(routine + ": out of memory");
  throw DeviceError(routine + " failed with status " + std::to_string(code));
}

/// A routine's S, D, C and Z forms, whose arguments differ only in what they point to.
template <class Signature>
class Routine {
 public:
  Routine(const ToolkitLibrary& library, const std::string& prefix, const char* real, const char* complex)
      : names_{prefix + "S" + real, prefix + "D" + real, prefix + "C" + complex, prefix + "Z" + complex} {
    for (std::size_t form = 0; form < names_.size(); ++form) {
      forms_[form] = library.function<Signature>(names_[form].c_str());
    }
  }
  Routine(const ToolkitLibrary& library, const std::string& prefix, const char* name)
      : Routine(library, prefix, name, name) {}

  template <class... Arguments>
  void operator()(DType dtype, Arguments... arguments) const {
    const auto form = static_cast<std::size_t>(dtype) - static_cast<std::size_t>(DType::f32);
    check(forms_.at(form)(arguments...), names_[form]);
  }

 private:
  std::array<std::string, 4> names_;
  std::array<Signature*, 4> forms_{};
};

}  // namespace vendor_detail

class Cublas {
 public:
  struct Operand {
    const void* data = nullptr;
    int leading = 1;
    std::int64_t step = 0;  ///< from one matrix to the next
    cublasOperation_t operation = CUBLAS_OP_N;
  };

  struct Gemm {
    DType dtype = DType::f64;
    int count = 1;
    int rows = 0;
    int columns = 0;
    int depth = 0;
    Operand a{};
    Operand b{};
    Operand c{};
    std::complex<double> alpha = 1;
    std::complex<double> beta = 0;
  };

  Cublas() { vendor_detail::check(api().create(&handle_), "cublasCreate"); }
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;

  void run(const Gemm& gemm, StreamView stream) {
    using vendor_detail::Untyped;
    use(stream);
    // A real routine reads the first half of a complex number.
    alignas(16) const std::array<std::complex<double>, 2> wide{gemm.alpha, gemm.beta};
    alignas(16) const std::array narrow{std::complex<float>(gemm.alpha), std::complex<float>(gemm.beta)};
    const bool is_wide = gemm.dtype == DType::f64 || gemm.dtype == DType::c128;
    const auto scalar = [&](std::size_t which) {
      return is_wide ? Untyped{&wide[which]} : Untyped{&narrow[which]};
    };
    api().gemm(gemm.dtype, handle_, gemm.a.operation, gemm.b.operation, gemm.rows, gemm.columns, gemm.depth,
               scalar(0), Untyped{gemm.a.data}, gemm.a.leading, gemm.a.step, Untyped{gemm.b.data},
               gemm.b.leading, gemm.b.step, scalar(1), Untyped{gemm.c.data}, gemm.c.leading, gemm.c.step,
               gemm.count);
  }

  /// Leaves R and the reflectors in each matrix. The arrays of pointers are on the GPU.
  void batched_geqrf(DType dtype, int rows, int columns, void* const* a, void* const* tau, int count,
                     StreamView stream) {
    using vendor_detail::Untyped;
    use(stream);
    int bad_argument = 0;  // the status tells of it too
    api().geqrf(dtype, handle_, rows, columns, Untyped{static_cast<const void*>(a)}, rows,
                Untyped{static_cast<const void*>(tau)}, &bad_argument, count);
  }

 private:
  struct Api {
    ToolkitLibrary library{"cublas"};
    decltype(&cublasCreate_v2) create = library.function<decltype(cublasCreate_v2)>("cublasCreate_v2");
    decltype(&cublasSetStream_v2) set_stream =
        library.function<decltype(cublasSetStream_v2)>("cublasSetStream_v2");
    vendor_detail::Routine<decltype(cublasZgemmStridedBatched)> gemm{library, "cublas", "gemmStridedBatched"};
    vendor_detail::Routine<decltype(cublasZgeqrfBatched)> geqrf{library, "cublas", "geqrfBatched"};
  };

  static const Api& api() {
    static const Api loaded;
    return loaded;
  }

  void use(StreamView stream) {
    vendor_detail::check(api().set_stream(handle_, static_cast<cudaStream_t>(stream.handle)),
                         "cublasSetStream");
  }

  cublasHandle_t handle_ = nullptr;
};

/// Every matrix is dense, and every pointer is to the GPU's memory. A workspace's length counts elements.
class Cusolver {
 public:
  struct Work {
    void* memory = nullptr;
    int length = 0;
    int* info = nullptr;  ///< 0 on success; one for each matrix
  };

  struct Qr {
    DType dtype = DType::f64;
    int rows = 0;
    int columns = 0;
    void* a = nullptr;
    void* tau = nullptr;       ///< min(rows, columns) elements
    bool is_complete = false;  ///< Q is square, and `a` has room for that

    [[nodiscard]] int q_columns() const { return is_complete ? rows : std::min(rows, columns); }
  };

  /// It reads the lower triangle, and leaves the vectors in `a`.
  struct Eigh {
    DType dtype = DType::f64;
    int size = 0;
    bool with_vectors = true;
    void* a = nullptr;
    void* values = nullptr;
  };

  /// The SVD destroys `a`. It wants memory for the vectors even where it does not compute them.
  struct Svd {
    DType dtype = DType::f64;
    int rows = 0;
    int columns = 0;
    bool with_vectors = true;
    void* a = nullptr;
    void* u = nullptr;
    void* s = nullptr;
    void* v = nullptr;
    bool is_full = false;
  };

  static constexpr int kLargestBatchedJacobi = 32;

  Cusolver() {
    vendor_detail::check(api().create(&handle_), "cusolverDnCreate");
    vendor_detail::check(api().create_jacobi(&jacobi_), "cusolverDnCreateGesvdjInfo");
  }
  Cusolver(const Cusolver&) = delete;
  Cusolver& operator=(const Cusolver&) = delete;

  void set_stream(StreamView stream) {
    vendor_detail::check(api().set_stream(handle_, static_cast<cudaStream_t>(stream.handle)),
                         "cusolverDnSetStream");
  }

  void set_most_sweeps(int sweeps) {
    vendor_detail::check(api().set_sweeps(jacobi_, sweeps), "cusolverDnXgesvdjSetMaxSweeps");
  }

  /// For both `geqrf` and `form_q`.
  int qr_length(const Qr& qr) {
    const int rank = std::min(qr.rows, qr.columns);
    int to_reflect = 0;
    int to_form = 0;
    api().geqrf_length(qr.dtype, handle_, qr.rows, qr.columns, Untyped{qr.a}, qr.rows, &to_reflect);
    api().orgqr_length(qr.dtype, handle_, qr.rows, qr.q_columns(), rank, Untyped{qr.a}, qr.rows,
                       Untyped{qr.tau}, &to_form);
    return std::max({to_reflect, to_form, 1});
  }

  /// Leaves R and the reflectors in `a`.
  void geqrf(const Qr& qr, const Work& work) {
    api().geqrf(qr.dtype, handle_, qr.rows, qr.columns, Untyped{qr.a}, qr.rows, Untyped{qr.tau},
                Untyped{work.memory}, work.length, work.info);
  }

  /// Turns the reflectors into Q.
  void form_q(const Qr& qr, const Work& work) {
    const int rank = std::min(qr.rows, qr.columns);
    api().orgqr(qr.dtype, handle_, qr.rows, qr.q_columns(), rank, Untyped{qr.a}, qr.rows, Untyped{qr.tau},
                Untyped{work.memory}, work.length, work.info);
  }

  int jacobi_length(const Svd& svd) {
    int length = 0;
    api().gesvdj_length(svd.dtype, handle_, job_of(svd), svd.is_full ? 0 : 1, svd.rows, svd.columns,
                        Untyped{svd.a}, svd.rows, Untyped{svd.s}, Untyped{svd.u}, svd.rows, Untyped{svd.v},
                        svd.columns, &length, jacobi_);
    return std::max(length, 1);
  }

  /// The SVD by gesvdj, which waits for the stream. `v` gets V.
  void jacobi(const Svd& svd, const Work& work) {
    api().gesvdj(svd.dtype, handle_, job_of(svd), svd.is_full ? 0 : 1, svd.rows, svd.columns, Untyped{svd.a},
                 svd.rows, Untyped{svd.s}, Untyped{svd.u}, svd.rows, Untyped{svd.v}, svd.columns,
                 Untyped{work.memory}, work.length, work.info, jacobi_);
  }

  int batched_jacobi_length(const Svd& svd, int count) {
    int length = 0;
    api().batched_length(svd.dtype, handle_, job_of(svd), svd.rows, svd.columns, Untyped{svd.a}, svd.rows,
                         Untyped{svd.s}, Untyped{svd.u}, svd.rows, Untyped{svd.v}, svd.columns, &length,
                         jacobi_, count);
    return std::max(length, 1);
  }

  /// The full SVDs of `count` matrices that follow one another, by gesvdjBatched. `v` gets V.
  void batched_jacobi(const Svd& svd, int count, const Work& work) {
    api().batched(svd.dtype, handle_, job_of(svd), svd.rows, svd.columns, Untyped{svd.a}, svd.rows,
                  Untyped{svd.s}, Untyped{svd.u}, svd.rows, Untyped{svd.v}, svd.columns, Untyped{work.memory},
                  work.length, work.info, jacobi_, count);
  }

  int qr_iteration_length(const Svd& svd) {
    int length = 0;
    api().gesvd_length(svd.dtype, handle_, svd.rows, svd.columns, &length);
    return std::max(length, 1);
  }

  /// The SVD by gesvd, which waits for the stream and takes no wide matrix. `v` gets Vᴴ.
  void qr_iteration(const Svd& svd, const Work& work) {
    const signed char job = !svd.with_vectors ? 'N' : svd.is_full ? 'A' : 'S';
    api().gesvd(svd.dtype, handle_, job, job, svd.rows, svd.columns, Untyped{svd.a}, svd.rows, Untyped{svd.s},
                Untyped{svd.u}, svd.rows, Untyped{svd.v}, svd.columns, Untyped{work.memory}, work.length,
                Untyped{nullptr}, work.info);
  }

  int eigh_length(const Eigh& eigh) {
    int length = 0;
    api().syevd_length(eigh.dtype, handle_, job_of(eigh), CUBLAS_FILL_MODE_LOWER, eigh.size, Untyped{eigh.a},
                       eigh.size, Untyped{eigh.values}, &length);
    return std::max(length, 1);
  }

  /// By divide and conquer, which waits for the stream.
  void eigh(const Eigh& eigh, const Work& work) {
    api().syevd(eigh.dtype, handle_, job_of(eigh), CUBLAS_FILL_MODE_LOWER, eigh.size, Untyped{eigh.a},
                eigh.size, Untyped{eigh.values}, Untyped{work.memory}, work.length, work.info);
  }

 private:
  using Untyped = vendor_detail::Untyped;
  template <class Signature>
  using Routine = vendor_detail::Routine<Signature>;

  struct Api {
    ToolkitLibrary library{"cusolver", CUSOLVER_VER_MAJOR};
    decltype(&cusolverDnCreate) create = library.function<decltype(cusolverDnCreate)>("cusolverDnCreate");
    decltype(&cusolverDnSetStream) set_stream =
        library.function<decltype(cusolverDnSetStream)>("cusolverDnSetStream");
    decltype(&cusolverDnCreateGesvdjInfo) create_jacobi =
        library.function<decltype(cusolverDnCreateGesvdjInfo)>("cusolverDnCreateGesvdjInfo");
    decltype(&cusolverDnXgesvdjSetMaxSweeps) set_sweeps =
        library.function<decltype(cusolverDnXgesvdjSetMaxSweeps)>("cusolverDnXgesvdjSetMaxSweeps");
    Routine<decltype(cusolverDnZgeqrf_bufferSize)> geqrf_length{library, "cusolverDn", "geqrf_bufferSize"};
    Routine<decltype(cusolverDnZgeqrf)> geqrf{library, "cusolverDn", "geqrf"};
    Routine<decltype(cusolverDnZungqr_bufferSize)> orgqr_length{library, "cusolverDn", "orgqr_bufferSize",
                                                                "ungqr_bufferSize"};
    Routine<decltype(cusolverDnZungqr)> orgqr{library, "cusolverDn", "orgqr", "ungqr"};
    Routine<decltype(cusolverDnZgesvdj_bufferSize)> gesvdj_length{library, "cusolverDn", "gesvdj_bufferSize"};
    Routine<decltype(cusolverDnZgesvdj)> gesvdj{library, "cusolverDn", "gesvdj"};
    Routine<decltype(cusolverDnZgesvdjBatched_bufferSize)> batched_length{library, "cusolverDn",
                                                                          "gesvdjBatched_bufferSize"};
    Routine<decltype(cusolverDnZgesvdjBatched)> batched{library, "cusolverDn", "gesvdjBatched"};
    Routine<decltype(cusolverDnZgesvd_bufferSize)> gesvd_length{library, "cusolverDn", "gesvd_bufferSize"};
    Routine<decltype(cusolverDnZgesvd)> gesvd{library, "cusolverDn", "gesvd"};
    Routine<decltype(cusolverDnZheevd_bufferSize)> syevd_length{library, "cusolverDn", "syevd_bufferSize",
                                                                "heevd_bufferSize"};
    Routine<decltype(cusolverDnZheevd)> syevd{library, "cusolverDn", "syevd", "heevd"};
  };

  static const Api& api() {
    static const Api loaded;
    return loaded;
  }

  template <class Problem>
  static cusolverEigMode_t job_of(const Problem& problem) {
    return problem.with_vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
  }

  cusolverDnHandle_t handle_ = nullptr;
  gesvdjInfo_t jacobi_ = nullptr;
};

}  // namespace nearlight::cuda
