// Lists of separate matrices. They become a ragged batch whose offsets count from one of them.
#include <algorithm>
#include <vector>

#include "ops/linalg/dispatch.hpp"
#include "ops/linalg/validate.hpp"

namespace nearlight::linalg {
namespace {

/// One operand's arrays, as offsets from the first that has memory.
class Origin {
 public:
  std::int64_t offset_of(const TensorView* view) {
    if (view == nullptr || view->elements() == 0) return 0;
    if (data_ == nullptr) data_ = view->data;
    const auto bytes = reinterpret_cast<std::intptr_t>(view->data) - reinterpret_cast<std::intptr_t>(data_);
    return bytes / static_cast<std::intptr_t>(size_of(view->dtype));
  }

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_ = nullptr;
};

/// The checker for a list, which may be empty.
ArgumentChecker checker_of(std::string_view operation, Matrices a, const std::optional<TensorView>& status) {
  return {operation, "a[0]", a.empty() ? status.value_or(TensorView{}) : a.front(), Pointers::required};
}

void refuse_capture(const ArgumentChecker& check, StreamView stream) {
  if (is_capturing(check.device(), stream)) {
    check.fail("a", "is a list, which a CUDA graph cannot capture; run a plan on blocks in a buffer instead");
  }
}

struct FactorLists {
  Matrices a{};
  Matrices left{};
  Matrices values{};
  Matrices right{};
};

void factorize(Method method, const FactorLists& lists, StreamView stream, const FactorOptions& options) {
  const Names names = names_of(method);
  const std::size_t count = lists.a.size();
  const ArgumentChecker check = checker_of(names.operation, lists.a, options.status);
  if (has_factors(method)) {
    check_length(check, names.left, lists.left.size(), count);
    check_length(check, names.right, lists.right.size(), count);
  }
  if (has_values(method)) check_length(check, "s", lists.values.size(), count);
  std::int32_t* const status = checked_status(check, options.status, static_cast<std::int64_t>(count));
  if (count == 0) return;
  const Job job{method, lists.a.front().dtype};
  check_dtype(check, job.dtype);

  std::vector<Factorization> matrices(count);
  Origin a;
  Origin left;
  Origin values;
  Origin right;
  check_each(count, [&](std::size_t index) {
    const auto entry = [&](Matrices list) { return list.empty() ? nullptr : &list[index]; };
    const FactorViews views{entry(lists.a), entry(lists.left), entry(lists.values), entry(lists.right)};
    check.rank("a", *views.a, 2, "[m, n]");
    Factorization& matrix = matrices[index] = checked_factorization(check, job, views, options.op);
    matrix.index = static_cast<std::int64_t>(index);
    matrix.a.offset = a.offset_of(views.a);
    matrix.left.offset = left.offset_of(views.left);
    matrix.right.offset = right.offset_of(views.right);
    matrix.values = values.offset_of(views.values);
  });
  check_apart(check, {{"a", lists.a}},
              {{names.left, lists.left},
               {"s", lists.values},
               {names.right, lists.right},
               {"status", arrays_of(options.status)}});

  const DeviceScope scope(check.device());
  refuse_capture(check, stream);
  const FactorizationOperands operands{.a = a.data(),
                                       .left = left.data(),
                                       .right = right.data(),
                                       .values = values.data(),
                                       .status = status,
                                       .conjugate_a = conjugates(options.op, job.dtype)};
  factorize(check, job, prepare(job, std::move(matrices), check.device(), stream), operands,
            {.stream = stream});
}

}  // namespace

void matmul(Matrices a, Matrices b, Matrices c, StreamView stream, const MatmulOptions& options) {
  const ArgumentChecker check = checker_of("matmul", a, std::nullopt);
  check_length(check, "b", b.size(), a.size());
  check_length(check, "c", c.size(), a.size());
  if (a.empty()) return;
  const DType dtype = a.front().dtype;
  check_dtype(check, dtype);
  ProductOperands operands = checked_operands(check, dtype, options);

  std::vector<Product> products(a.size());
  Origin a_origin;
  Origin b_origin;
  Origin c_origin;
  check_each(a.size(), [&](std::size_t index) {
    check.rank("a", a[index], 2, "[m, k]");
    check.rank("b", b[index], 2, "[k, n]");
    check.rank("c", c[index], 2, "[m, n]");
    Product& product = products[index] =
        checked_product(check, dtype, a[index], b[index], c[index], options.op_a, options.op_b);
    product.a.offset = a_origin.offset_of(&a[index]);
    product.b.offset = b_origin.offset_of(&b[index]);
    product.c.offset = c_origin.offset_of(&c[index]);
  });
  check_apart(check, {{"a", a}, {"b", b}}, {{"c", c}});

  const DeviceScope scope(check.device());
  refuse_capture(check, stream);
  operands.a = a_origin.data();
  operands.b = b_origin.data();
  operands.c = c_origin.data();
  multiply(prepare(std::move(products), check.device(), stream), operands, stream);
}

void qr(Matrices a, Matrices q, Matrices r, StreamView stream, const FactorOptions& options) {
  factorize(Method::qr, {.a = a, .left = q, .right = r}, stream, options);
}

void svd(Matrices a, Matrices u, Matrices s, Matrices vh, StreamView stream, const FactorOptions& options) {
  factorize(Method::svd, {.a = a, .left = u, .values = s, .right = vh}, stream, options);
}

void svdvals(Matrices a, Matrices s, StreamView stream, const FactorOptions& options) {
  factorize(Method::singular_values, {.a = a, .values = s}, stream, options);
}

}  // namespace nearlight::linalg
