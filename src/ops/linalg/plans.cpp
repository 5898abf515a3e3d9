// Plans: blocks that are checked and scheduled once, and run on any buffers.
#include "ops/linalg/blocks.hpp"
#include "ops/linalg/dispatch.hpp"

namespace nearlight::linalg {
namespace {

ArgumentChecker checker_of(std::string_view operation, Device device, Pointers pointers) {
  return {operation, "the plan", {.device = device}, pointers};
}

/// A plan that was moved from has nothing to run.
template <class Plan>
const Plan& existing(const std::shared_ptr<const Plan>& plan) {
  if (!plan) throw InvalidArgument("the plan has been moved from");
  return *plan;
}

}  // namespace

class detail::ProductPlan {
 public:
  ProductPlan(const ArgumentChecker& check, DType dtype, Blocks a, Blocks b, Blocks c, Op op_a, Op op_b)
      : dtype_(dtype),
        op_a_(op_a),
        op_b_(op_b),
        operands_(check, {{{check, "a", dtype, a}, {check, "b", dtype, b}, {check, "c", dtype, c}}}) {
    check_dtype(check, dtype);
    check_length(check, "b", b.size(), a.size());
    check_length(check, "c", c.size(), a.size());
    std::vector<Product> products(a.size());
    check_each(a.size(), [&](std::size_t index) {
      Product& product = products[index] =
          checked_product(check, dtype, operands_[kA].view(index), operands_[kB].view(index),
                          operands_[kC].view(index), op_a, op_b);
      product.a.offset = operands_[kA].offset(index);
      product.b.offset = operands_[kB].offset(index);
      product.c.offset = operands_[kC].offset(index);
    });
    const DeviceScope scope(check.device());
    batch_ = prepare(std::move(products), check.device(), std::nullopt);
  }

  void run(const TensorView& a, const TensorView& b, const TensorView& c, StreamView stream,
           std::complex<double> alpha, std::complex<double> beta) const {
    const ArgumentChecker check = checker_of("matmul", batch_.device, Pointers::required);
    ProductOperands operands = checked_operands(check, dtype_, {op_a_, op_b_, alpha, beta});
    operands_.check_buffers(check, {&a, &b, &c});
    operands.a = a.data;
    operands.b = b.data;
    operands.c = c.data;
    const DeviceScope scope(batch_.device);
    multiply(batch_, operands, stream);
  }

 private:
  enum Operand : std::uint8_t { kA, kB, kC };

  DType dtype_;
  Op op_a_;
  Op op_b_;
  BlockOperands operands_;
  RaggedBatch<Product> batch_;
};

class detail::FactorPlan {
 public:
  FactorPlan(Job job, Device device, Blocks a, Blocks left, Blocks right, Op op)
      : FactorPlan(checker_of(names_of(job.method).operation, device, Pointers::ignored), job, a, left, right,
                   op) {}

  [[nodiscard]] std::size_t workspace_bytes() const { return batch_.workspace_bytes; }

  void run(const FactorViews& buffers, const Context& context,
           const std::optional<TensorView>& status) const {
    const ArgumentChecker check =
        checker_of(names_of(job_.method).operation, batch_.device, Pointers::required);
    const auto data_of = [](const TensorView* buffer) { return buffer == nullptr ? nullptr : buffer->data; };
    const FactorizationOperands operands{
        .a = buffers.a->data,
        .left = data_of(buffers.left),
        .right = data_of(buffers.right),
        .values = data_of(buffers.values),
        .status = checked_status(check, status, static_cast<std::int64_t>(operands_[kA].size())),
        .conjugate_a = conjugates(op_, job_.dtype)};
    operands_.check_buffers(check, {buffers.a, nullptr, buffers.left, buffers.right, buffers.values,
                                    status ? &*status : nullptr});
    const DeviceScope scope(batch_.device);
    factorize(check, job_, batch_, operands, context);
  }

 private:
  enum Operand : std::uint8_t { kA, kLeft = BlockOperands::kInputs, kRight };

  static BlockOperands operands_of(const ArgumentChecker& check, Job job, Blocks a, Blocks left,
                                   Blocks right) {
    check_dtype(check, job.dtype);
    const Names names = names_of(job.method);
    BlockOperand input(check, "a", job.dtype, a);
    std::int64_t values = 0;
    for (const Block& block : a) values += std::min(block.rows, block.columns);
    const auto vector_of = [](std::int64_t length) { return std::array{Block{length, 1, 0, 1, 1}}; };
    return {check,
            {{std::move(input),
              {},
              {check, names.left, job.dtype, left},
              {check, names.right, job.dtype, right},
              {check, "s", real_dtype(job.dtype), vector_of(values)},
              {check, "status", DType::i32, vector_of(std::ssize(a))}}}};
  }

  FactorPlan(const ArgumentChecker& check, Job job, Blocks a, Blocks left, Blocks right, Op op)
      : job_(job), op_(op), operands_(operands_of(check, job, a, left, right)) {
    if (has_factors(job.method)) {
      check_length(check, operands_[kLeft].name(), left.size(), a.size());
      check_length(check, operands_[kRight].name(), right.size(), a.size());
    }
    std::vector<Factorization> matrices(a.size());
    std::int64_t values = 0;
    check_each(a.size(), [&](std::size_t index) {
      Factorization& matrix = matrices[index] = checked_block(check, index);
      matrix.index = static_cast<std::int64_t>(index);
      matrix.a.offset = operands_[kA].offset(index);
      matrix.values = has_values(job.method) ? values : 0;
      values += std::min(matrix.rows, matrix.columns);
    });
    const DeviceScope scope(check.device());
    batch_ = prepare(job, std::move(matrices), check.device(), std::nullopt);
  }

  [[nodiscard]] Factorization checked_block(const ArgumentChecker& check, std::size_t index) const {
    const TensorView a = operands_[kA].view(index);
    if (!has_factors(job_.method)) return checked_factorization(check, job_, {.a = &a}, op_);
    const TensorView left = operands_[kLeft].view(index);
    const TensorView right = operands_[kRight].view(index);
    Factorization matrix = checked_factorization(check, job_, {.a = &a, .left = &left, .right = &right}, op_);
    matrix.left.offset = operands_[kLeft].offset(index);
    matrix.right.offset = operands_[kRight].offset(index);
    return matrix;
  }

  Job job_;
  Op op_;
  BlockOperands operands_;
  RaggedBatch<Factorization> batch_;
};

MatmulPlan::MatmulPlan(Device device, DType dtype, Blocks a, Blocks b, Blocks c, Op op_a, Op op_b)
    : plan_(std::make_shared<detail::ProductPlan>(checker_of("matmul", device, Pointers::ignored), dtype, a,
                                                  b, c, op_a, op_b)) {}

void MatmulPlan::run(const TensorView& a, const TensorView& b, const TensorView& c, const Context& context,
                     std::complex<double> alpha, std::complex<double> beta) const {
  existing(plan_).run(a, b, c, context.stream, alpha, beta);
}

QrPlan::QrPlan(Device device, DType dtype, Blocks a, Blocks q, Blocks r, Op op)
    : plan_(std::make_shared<detail::FactorPlan>(Job{Method::qr, dtype}, device, a, q, r, op)) {}

std::size_t QrPlan::workspace_bytes() const { return existing(plan_).workspace_bytes(); }

void QrPlan::run(const TensorView& a, const TensorView& q, const TensorView& r, const Context& context,
                 const std::optional<TensorView>& status) const {
  existing(plan_).run({.a = &a, .left = &q, .right = &r}, context, status);
}

SvdPlan::SvdPlan(Device device, DType dtype, Blocks a, Blocks u, Blocks vh, Op op)
    : plan_(std::make_shared<detail::FactorPlan>(Job{Method::svd, dtype}, device, a, u, vh, op)) {}

std::size_t SvdPlan::workspace_bytes() const { return existing(plan_).workspace_bytes(); }

void SvdPlan::run(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
                  const Context& context, const std::optional<TensorView>& status) const {
  existing(plan_).run({.a = &a, .left = &u, .values = &s, .right = &vh}, context, status);
}

SvdvalsPlan::SvdvalsPlan(Device device, DType dtype, Blocks a)
    : plan_(std::make_shared<detail::FactorPlan>(Job{Method::singular_values, dtype}, device, a, Blocks{},
                                                 Blocks{}, Op::none)) {}

std::size_t SvdvalsPlan::workspace_bytes() const { return existing(plan_).workspace_bytes(); }

void SvdvalsPlan::run(const TensorView& a, const TensorView& s, const Context& context,
                      const std::optional<TensorView>& status) const {
  existing(plan_).run({.a = &a, .values = &s}, context, status);
}

}  // namespace nearlight::linalg
