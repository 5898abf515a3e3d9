#include "nearlight/linalg.h"

#include <fmt/format.h>

#include <variant>
#include <vector>

#include "c_api/call.hpp"
#include "nearlight/dlpack.hpp"
#include "nearlight/linalg.hpp"

namespace linalg = nearlight::linalg;

struct nearlight_linalg_plan {
  std::variant<linalg::MatmulPlan, linalg::QrPlan, linalg::SvdPlan, linalg::SvdvalsPlan> plan;
};

namespace nearlight::c_api {
namespace {

static_assert(NEARLIGHT_OP_TRANSPOSE == static_cast<int>(linalg::Op::transpose) &&
              NEARLIGHT_OP_CONJUGATE == static_cast<int>(linalg::Op::conjugate) &&
              NEARLIGHT_OP_ADJOINT == static_cast<int>(linalg::Op::adjoint));
static_assert(NEARLIGHT_MATRIX_NOT_FINITE == static_cast<int>(linalg::Status::not_finite) &&
              NEARLIGHT_MATRIX_NOT_CONVERGED == static_cast<int>(linalg::Status::not_converged));

std::complex<double> scalar(const double* parts, double if_null) {
  return parts == nullptr ? if_null : std::complex(parts[0], parts[1]);
}

class LinalgCall : public Call {
 public:
  LinalgCall(std::string_view operation, const nearlight_options* options) : Call(operation, options) {
    if (!variant().empty()) fail("options.variant", "must be null, since this operation has no variants");
  }

  [[nodiscard]] Context context_or_default(const nearlight_context* given) const {
    return given == nullptr ? Context{} : context(given);
  }

  [[nodiscard]] linalg::Op op(std::string_view name, nearlight_op given) const {
    if (given < NEARLIGHT_OP_NONE || given > NEARLIGHT_OP_ADJOINT) {
      fail(name, fmt::format("must be a NEARLIGHT_OP_ value, but is {}", given));
    }
    return static_cast<linalg::Op>(given);
  }

  [[nodiscard]] linalg::MatmulOptions matmul_options(nearlight_op op_a, nearlight_op op_b,
                                                     const double* alpha, const double* beta) const {
    return {op("op_a", op_a), op("op_b", op_b), scalar(alpha, 1), scalar(beta, 0)};
  }

  [[nodiscard]] std::optional<TensorView> status(const DLTensor* given) const {
    return given == nullptr ? std::nullopt : std::optional(view("status", given));
  }

  [[nodiscard]] linalg::FactorOptions factor_options(nearlight_op given_op,
                                                     const DLTensor* given_status) const {
    return {op("op", given_op), status(given_status)};
  }

  [[nodiscard]] std::vector<TensorView> views(std::string_view name, const DLTensor* tensors,
                                              std::size_t count) const {
    std::vector<TensorView> all;
    all.reserve(count);
    for (const DLTensor& tensor : array(name, tensors, count)) all.push_back(view(name, &tensor));
    return all;
  }

  [[nodiscard]] std::vector<linalg::Block> blocks(std::string_view name, const nearlight_block* given,
                                                  std::size_t count) const {
    std::vector<linalg::Block> all;
    all.reserve(count);
    for (const auto& [rows, columns, offset, row_stride, column_stride] : array(name, given, count)) {
      all.push_back({rows, columns, offset, row_stride, column_stride});
    }
    return all;
  }

  template <class Plan>
  const Plan& plan(const nearlight_linalg_plan* given) const {
    const Plan* found = std::get_if<Plan>(&required("plan", given).plan);
    if (found == nullptr) fail("plan", "was made for another operation");
    return *found;
  }

 private:
  template <class T>
  std::span<const T> array(std::string_view name, const T* first, std::size_t count) const {
    return {count == 0 ? first : &required(name, first), count};
  }
};

template <class Function>
nearlight_status run(std::string_view operation, const nearlight_options* options, const Function& function) {
  return guarded([&] { function(LinalgCall(operation, options)); });
}

template <class Function>
nearlight_status make_plan(std::string_view operation, const DLDevice& device, DLDataType dtype,
                           nearlight_linalg_plan** plan, const Function& make) {
  return run(operation, nullptr, [&](const LinalgCall& call) {
    call.required("plan", plan) = nullptr;
    *plan = new nearlight_linalg_plan{make(call, detail::device_from(device), detail::dtype_from(dtype))};
  });
}

}  // namespace
}  // namespace nearlight::c_api

using nearlight::Device;
using nearlight::DType;
using nearlight::c_api::LinalgCall;
using nearlight::c_api::make_plan;
using nearlight::c_api::run;
using nearlight::c_api::scalar;

nearlight_status nearlight_matmul(const DLTensor* a, nearlight_op op_a, const DLTensor* b, nearlight_op op_b,
                                  const DLTensor* c, const double* alpha, const double* beta,
                                  const nearlight_options* options, const nearlight_context* context) {
  return run("matmul", options, [&](const LinalgCall& call) {
    linalg::matmul(call.view("a", a), call.view("b", b), call.view("c", c), call.context_or_default(context),
                   call.matmul_options(op_a, op_b, alpha, beta));
  });
}

nearlight_status nearlight_qr(const DLTensor* a, nearlight_op op, const DLTensor* q, const DLTensor* r,
                              const DLTensor* status, const nearlight_options* options,
                              const nearlight_context* context) {
  return run("qr", options, [&](const LinalgCall& call) {
    linalg::qr(call.view("a", a), call.view("q", q), call.view("r", r), call.context_or_default(context),
               call.factor_options(op, status));
  });
}

nearlight_status nearlight_svd(const DLTensor* a, nearlight_op op, const DLTensor* u, const DLTensor* s,
                               const DLTensor* vh, const DLTensor* status, const nearlight_options* options,
                               const nearlight_context* context) {
  return run("svd", options, [&](const LinalgCall& call) {
    linalg::svd(call.view("a", a), call.view("u", u), call.view("s", s), call.view("vh", vh),
                call.context_or_default(context), call.factor_options(op, status));
  });
}

nearlight_status nearlight_svdvals(const DLTensor* a, const DLTensor* s, const DLTensor* status,
                                   const nearlight_options* options, const nearlight_context* context) {
  return run("svdvals", options, [&](const LinalgCall& call) {
    linalg::svdvals(call.view("a", a), call.view("s", s), call.context_or_default(context),
                    {.status = call.status(status)});
  });
}

nearlight_status nearlight_qr_workspace_bytes(const DLTensor* a, nearlight_op op, size_t* bytes) {
  return run("qr", nullptr, [&](const LinalgCall& call) {
    call.required("bytes", bytes) = linalg::qr_workspace_bytes(call.view("a", a), call.op("op", op));
  });
}

nearlight_status nearlight_svd_workspace_bytes(const DLTensor* a, nearlight_op op, size_t* bytes) {
  return run("svd", nullptr, [&](const LinalgCall& call) {
    call.required("bytes", bytes) = linalg::svd_workspace_bytes(call.view("a", a), call.op("op", op));
  });
}

nearlight_status nearlight_svdvals_workspace_bytes(const DLTensor* a, size_t* bytes) {
  return run("svdvals", nullptr, [&](const LinalgCall& call) {
    call.required("bytes", bytes) = linalg::svdvals_workspace_bytes(call.view("a", a));
  });
}

nearlight_status nearlight_matmul_list(size_t count, const DLTensor* a, nearlight_op op_a, const DLTensor* b,
                                       nearlight_op op_b, const DLTensor* c, const double* alpha,
                                       const double* beta, const nearlight_options* options,
                                       const nearlight_context* context) {
  return run("matmul", options, [&](const LinalgCall& call) {
    linalg::matmul(call.views("a", a, count), call.views("b", b, count), call.views("c", c, count),
                   call.context_or_default(context).stream, call.matmul_options(op_a, op_b, alpha, beta));
  });
}

nearlight_status nearlight_qr_list(size_t count, const DLTensor* a, nearlight_op op, const DLTensor* q,
                                   const DLTensor* r, const DLTensor* status,
                                   const nearlight_options* options, const nearlight_context* context) {
  return run("qr", options, [&](const LinalgCall& call) {
    linalg::qr(call.views("a", a, count), call.views("q", q, count), call.views("r", r, count),
               call.context_or_default(context).stream, call.factor_options(op, status));
  });
}

nearlight_status nearlight_svd_list(size_t count, const DLTensor* a, nearlight_op op, const DLTensor* u,
                                    const DLTensor* s, const DLTensor* vh, const DLTensor* status,
                                    const nearlight_options* options, const nearlight_context* context) {
  return run("svd", options, [&](const LinalgCall& call) {
    linalg::svd(call.views("a", a, count), call.views("u", u, count), call.views("s", s, count),
                call.views("vh", vh, count), call.context_or_default(context).stream,
                call.factor_options(op, status));
  });
}

nearlight_status nearlight_svdvals_list(size_t count, const DLTensor* a, const DLTensor* s,
                                        const DLTensor* status, const nearlight_options* options,
                                        const nearlight_context* context) {
  return run("svdvals", options, [&](const LinalgCall& call) {
    linalg::svdvals(call.views("a", a, count), call.views("s", s, count),
                    call.context_or_default(context).stream, {.status = call.status(status)});
  });
}

nearlight_status nearlight_matmul_plan(DLDevice device, DLDataType dtype, size_t count,
                                       const nearlight_block* a, nearlight_op op_a, const nearlight_block* b,
                                       nearlight_op op_b, const nearlight_block* c,
                                       nearlight_linalg_plan** plan) {
  return make_plan("matmul", device, dtype, plan, [&](const LinalgCall& call, Device on, DType of) {
    return linalg::MatmulPlan(on, of, call.blocks("a", a, count), call.blocks("b", b, count),
                              call.blocks("c", c, count), call.op("op_a", op_a), call.op("op_b", op_b));
  });
}

nearlight_status nearlight_qr_plan(DLDevice device, DLDataType dtype, size_t count, const nearlight_block* a,
                                   nearlight_op op, const nearlight_block* q, const nearlight_block* r,
                                   nearlight_linalg_plan** plan) {
  return make_plan("qr", device, dtype, plan, [&](const LinalgCall& call, Device on, DType of) {
    return linalg::QrPlan(on, of, call.blocks("a", a, count), call.blocks("q", q, count),
                          call.blocks("r", r, count), call.op("op", op));
  });
}

nearlight_status nearlight_svd_plan(DLDevice device, DLDataType dtype, size_t count, const nearlight_block* a,
                                    nearlight_op op, const nearlight_block* u, const nearlight_block* vh,
                                    nearlight_linalg_plan** plan) {
  return make_plan("svd", device, dtype, plan, [&](const LinalgCall& call, Device on, DType of) {
    return linalg::SvdPlan(on, of, call.blocks("a", a, count), call.blocks("u", u, count),
                           call.blocks("vh", vh, count), call.op("op", op));
  });
}

nearlight_status nearlight_svdvals_plan(DLDevice device, DLDataType dtype, size_t count,
                                        const nearlight_block* a, nearlight_linalg_plan** plan) {
  return make_plan("svdvals", device, dtype, plan, [&](const LinalgCall& call, Device on, DType of) {
    return linalg::SvdvalsPlan(on, of, call.blocks("a", a, count));
  });
}

nearlight_status nearlight_linalg_plan_workspace_bytes(const nearlight_linalg_plan* plan, size_t* bytes) {
  return run("workspace_bytes", nullptr, [&](const LinalgCall& call) {
    const auto bytes_of = [](const auto& kind) -> std::size_t {
      if constexpr (requires { kind.workspace_bytes(); }) return kind.workspace_bytes();
      return 0;
    };
    call.required("bytes", bytes) = std::visit(bytes_of, call.required("plan", plan).plan);
  });
}

void nearlight_linalg_plan_destroy(nearlight_linalg_plan* plan) { delete plan; }

nearlight_status nearlight_matmul_run(const nearlight_linalg_plan* plan, const DLTensor* a, const DLTensor* b,
                                      const DLTensor* c, const double* alpha, const double* beta,
                                      const nearlight_options* options, const nearlight_context* context) {
  return run("matmul", options, [&](const LinalgCall& call) {
    call.plan<linalg::MatmulPlan>(plan).run(call.view("a", a), call.view("b", b), call.view("c", c),
                                            call.context_or_default(context), scalar(alpha, 1),
                                            scalar(beta, 0));
  });
}

nearlight_status nearlight_qr_run(const nearlight_linalg_plan* plan, const DLTensor* a, const DLTensor* q,
                                  const DLTensor* r, const DLTensor* status, const nearlight_options* options,
                                  const nearlight_context* context) {
  return run("qr", options, [&](const LinalgCall& call) {
    call.plan<linalg::QrPlan>(plan).run(call.view("a", a), call.view("q", q), call.view("r", r),
                                        call.context_or_default(context), call.status(status));
  });
}

nearlight_status nearlight_svd_run(const nearlight_linalg_plan* plan, const DLTensor* a, const DLTensor* u,
                                   const DLTensor* s, const DLTensor* vh, const DLTensor* status,
                                   const nearlight_options* options, const nearlight_context* context) {
  return run("svd", options, [&](const LinalgCall& call) {
    call.plan<linalg::SvdPlan>(plan).run(call.view("a", a), call.view("u", u), call.view("s", s),
                                         call.view("vh", vh), call.context_or_default(context),
                                         call.status(status));
  });
}

nearlight_status nearlight_svdvals_run(const nearlight_linalg_plan* plan, const DLTensor* a,
                                       const DLTensor* s, const DLTensor* status,
                                       const nearlight_options* options, const nearlight_context* context) {
  return run("svdvals", options, [&](const LinalgCall& call) {
    call.plan<linalg::SvdvalsPlan>(plan).run(call.view("a", a), call.view("s", s),
                                             call.context_or_default(context), call.status(status));
  });
}
