#include <limits>
#include <set>

#include "core/overlap.hpp"
#include "linalg/batches.hpp"
#include "ops/linalg/validate.hpp"
#include "support/errors.hpp"

namespace nearlight::linalg::test {
namespace {

using nearlight::test::refuses;

#define EXPECT_REFUSED(call, text) EXPECT_THAT([&] { call; }, refuses(text))

class LinalgArguments : public testing::Test {
 protected:
  /// A row-major array in the `slot`-th hundred of the elements.
  TensorView array(int slot, const Dims& shape, DType dtype = DType::f64) {
    return TensorView::row_major(&memory_[static_cast<std::size_t>(slot) * 100], dtype, Device::cpu(), shape);
  }

  static TensorView with_strides(TensorView view, const Dims& strides) {
    view.strides = strides;
    return view;
  }

  std::vector<double> memory_ = std::vector<double>(600, 1.0);
  const TensorView a_ = array(0, {2, 4, 3});
  const TensorView q_ = array(1, {2, 4, 3});
  const TensorView r_ = array(2, {2, 3, 3});
  const TensorView s_ = array(3, {2, 3});
};

TEST_F(LinalgArguments, Shapes) {
  EXPECT_REFUSED(qr(array(0, {4}), q_, r_), "qr: a must have shape [..., m, n], but has [4]");
  EXPECT_REFUSED(qr(array(0, {2, -4, 3}), q_, r_), "a must have shape [..., m, n]");
  EXPECT_REFUSED(qr(a_, array(1, {2, 4, 4}), r_), "qr: q must have shape [2, 4, 3], but has [2, 4, 4]");
  EXPECT_REFUSED(svd(a_, q_, array(3, {6}), r_), "svd: s must have shape [2, 3], but has [6]");
  EXPECT_REFUSED(svd(a_, q_, s_, r_, {}, {.op = Op::adjoint}), "u must have shape [2, 3, 3]");
  EXPECT_REFUSED(svdvals(a_, with_strides(s_, {1, 2})), "svdvals: s must have a contiguous last axis");
  EXPECT_REFUSED(qr(with_strides(a_, {1}), q_, r_), "a must have 3 strides");
  EXPECT_REFUSED(matmul(a_, q_, r_),
                 "b must have as many rows as a has columns, but a is 4 × 3 and b is 4 × 3");
  EXPECT_REFUSED(matmul(a_, r_, array(3, {2, 3, 4})), "c must have shape [2, 4, 3], but has [2, 3, 4]");
  EXPECT_REFUSED(matmul(a_, array(2, {3, 3, 3}), q_), "b must have batch axes that broadcast");
  EXPECT_REFUSED(matmul(a_, r_, array(1, {4, 3})), "a must have batch axes that broadcast");
}

TEST_F(LinalgArguments, CholeskyTakesSquareMatricesInEachForm) {
  const std::array matrices{array(0, {1, 1}), array(1, {1, 1}), array(2, {1, 1})};
  const std::vector<Block> blocks = packed(std::vector<Shape>{{1, 1}});
  memory_[0] = 256;
  cholesky(matrices[0], matrices[1]);
  cholesky(std::span(matrices).subspan(1, 1), std::span(matrices).subspan(2, 1));
  CholeskyPlan(Device::cpu(), DType::f64, blocks, blocks).run(matrices[2], matrices[0]);
  EXPECT_THAT((std::array{memory_[100], memory_[200], memory_[0]}), testing::ElementsAre(16, 4, 2));

  EXPECT_REFUSED(cholesky(a_, q_), "cholesky: a must be square, but is 4 × 3");
  EXPECT_REFUSED(factorize(Method::cholesky, r_, {}), "cholesky: results must have 1 entries, but has 0");
}

TEST_F(LinalgArguments, TheMethodsByName) {
  using testing::ElementsAre;
  const auto firsts = [&] { return std::array{memory_[100], memory_[200]}; };
  const TensorView a = array(0, {1, 1});
  const TensorView left = array(1, {1, 1});
  const TensorView right = array(2, {1, 1});
  memory_[0] = -4;
  eigh(a, array(1, {1}), right);
  EXPECT_THAT(firsts(), ElementsAre(-4, 1));
  polar(a, left, right);
  EXPECT_THAT(firsts(), ElementsAre(-1, 4));
  solve(a, right, left);
  eigvalsh(left, array(2, {1}));
  EXPECT_THAT(firsts(), ElementsAre(-1, -1));
  solve_triangular(left, a, right, {}, {.unitriangular = true});
  EXPECT_THAT(firsts(), ElementsAre(-1, -4));
  svd_full(a, left, array(3, {1}), right);
  EXPECT_THAT(firsts(), ElementsAre(1, -1));
  qr_complete(a, left, right);
  EXPECT_THAT(firsts(), ElementsAre(-1, 4));
  matmul(array(4, {3}), array(4, {3}), array(1, {}));
  EXPECT_EQ(memory_[100], 3);
}

TEST_F(LinalgArguments, Solvers) {
  const TensorView b = array(3, {3, 2});
  const TensorView x = array(4, {2, 3, 2});
  EXPECT_REFUSED(factorize(Method::solve, r_, {}), "method must be a factorization, but is solve");
  EXPECT_REFUSED(solve(Method::qr, r_, b, x), "method must be a solver, but is qr");
  EXPECT_REFUSED(solve(r_, b, x, {}, {.upper = true}), "upper must be false");
  EXPECT_REFUSED(solve(r_, b, x, {}, {.op_b = Op::transpose}), "b must have as many rows as a");
  EXPECT_REFUSED(solve(r_, b, array(4, {3, 2})), "a must have batch axes that broadcast to those of x");
  EXPECT_REFUSED(solve(r_, b, array(4, {2, 3, 3})), "x must have shape [2, 3, 2]");
  EXPECT_REFUSED(solve(r_, x, x), "x must not overlap b");
  EXPECT_REFUSED(solve(r_, b, x, {}, {.status = array(5, {1}, DType::i32)}), "status must have 2 elements");

  // op_a(A) is [[2, 1], [0, 4]], and 7 lies in the triangle that is not read.
  std::ranges::copy(std::array{2, 7, 1, 4}, memory_.begin());
  solve_triangular(array(0, {2, 2}), array(3, {1, 2}), array(4, {2, 1}), {},
                   {.upper = true, .op_a = Op::transpose, .op_b = Op::adjoint});
  EXPECT_THAT(std::span(memory_).subspan(400, 2), testing::ElementsAre(0.375, 0.25));
}

TEST_F(LinalgArguments, SumsOfProducts) {
  const std::vector a{array(0, {1, 2}), array(0, {1, 2})};
  const std::vector c{array(2, {1, 1}), array(3, {1, 1})};
  const std::array<std::int64_t, 2> into{1, 1};
  matmul(a, a, c, {}, {.op_b = Op::transpose, .beta = 3, .into = into});
  EXPECT_THAT((std::array{memory_[200], memory_[300]}), testing::ElementsAre(3, 7));
  matmul(Matrices(), Matrices(), c, {}, {.into = Indices()});
  EXPECT_THAT((std::array{memory_[200], memory_[300]}), testing::ElementsAre(0, 0));
  EXPECT_REFUSED(matmul(a, a, Matrices(c).first(1), {}, {.into = into}),
                 "into must be at least 0 and below 1, but is 1");
  EXPECT_REFUSED(matmul(a_, r_, q_, {}, {.into = into}), "into is for lists");
}

TEST_F(LinalgArguments, Truncation) {
  const std::vector a{array(0, {2, 2})};
  const std::vector s{array(2, {2})};
  const TensorView discarded = array(4, {});
  std::ranges::copy(std::array{3, 0, 0, 4}, memory_.begin());
  EXPECT_THAT(truncated_svd(a, std::vector{array(1, {2, 2})}, s, std::vector{array(3, {2, 2})}, discarded,
                            {.max_rank = 1}),
              testing::ElementsAre(1));
  EXPECT_DOUBLE_EQ(memory_[400], 0.36);
  EXPECT_REFUSED(kept_ranks(std::vector{array(0, {4})}, discarded, {}), "s must descend");
  EXPECT_REFUSED(kept_ranks(s, discarded, {.max_rank = -1}), "max_rank must not be negative");
  EXPECT_REFUSED(kept_ranks(s, discarded, {.tolerance = 2}), "tolerance must be from 0 to 1");
  EXPECT_REFUSED(kept_ranks(s, array(4, {2}), {}), "discarded must have 1 elements");

  const auto block = [](std::int64_t rows, std::int64_t columns) {
    return packed(std::vector<Shape>{{rows, columns}});
  };
  const auto plan_for = [&](Blocks u, Blocks vh) {
    return TruncatedSvdPlan(Device::cpu(), DType::f64, block(1, 4), u, vh, {}, {}, Op::transpose);
  };
  EXPECT_REFUSED(plan_for(block(4, 2), block(2, 1)), "u must have at most 1 columns");
  EXPECT_REFUSED(plan_for(block(1, 1), block(1, 4)), "u must have shape [4, 1]");
  const TruncatedSvdPlan plan = plan_for(block(4, 1), block(1, 1));
  const Buffer workspace(Device::cpu(), plan.workspace_bytes());
  const auto run = [&](int slot_of_u, std::size_t bytes) {
    plan.run(a[0], array(slot_of_u, {4}), s[0], array(3, {1}), discarded, array(5, {1}, DType::i32),
             {.workspace = workspace.data(), .workspace_bytes = bytes});
  };
  run(1, plan.workspace_bytes());
  EXPECT_DOUBLE_EQ(memory_[103], 0.8);
  EXPECT_DOUBLE_EQ(memory_[200], 5);
  EXPECT_REFUSED(run(1, 1), "workspace must hold");
  EXPECT_REFUSED(run(0, plan.workspace_bytes()), "u must not overlap a");
}

TEST_F(LinalgArguments, SizesBeyondAnyMemory) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  EXPECT_REFUSED(svdvals(array(0, {std::int64_t{1} << 31U, 1}), s_),
                 "a must have under 2^31 rows and columns");
  EXPECT_REFUSED(svdvals(with_strides(a_, {kHuge, 3, 1}), s_), "a reaches beyond any memory");
  EXPECT_REFUSED(svdvals(with_strides(array(0, {kHuge, kHuge, 4, 3}), {0, 0, 3, 1}), s_),
                 "a reaches beyond any memory");
  EXPECT_REFUSED(packed(std::vector<Shape>{{kHuge, 2}}), "must lie within a buffer");
  EXPECT_REFUSED(packed(std::vector<Shape>({{1, 1}, {-1, 2}})), "must have no negative extent");
}

TEST_F(LinalgArguments, DtypesDevicesAndPointers) {
  EXPECT_REFUSED(qr(array(0, {2, 4, 3}, DType::f16), q_, r_),
                 "a must be float32, float64, complex64 or complex128");
  EXPECT_REFUSED(qr(a_, q_, array(2, {2, 3, 3}, DType::f32)), "r must be float64, but is float32");
  EXPECT_REFUSED(svdvals(array(0, {2, 4, 3}, DType::c128), array(3, {2, 3}, DType::c128)),
                 "s must be float64");
  EXPECT_REFUSED(matmul(a_, r_, q_, {}, {.alpha = {1, 2}}), "alpha must be real for float64, but is 1+2i");
  TensorView wrong = q_;
  wrong.device = Device::cuda();
  EXPECT_REFUSED(qr(a_, wrong, r_), "q must be on cpu like a, but is on cuda:0");
  wrong = q_;
  wrong.data = nullptr;
  EXPECT_REFUSED(qr(a_, wrong, r_), "q has a null data pointer");
  wrong = array(0, {2, 2}, DType::c128);
  wrong.data = reinterpret_cast<float*>(memory_.data()) + 1;
  EXPECT_REFUSED(svdvals(wrong, array(3, {2})), "a must start at a multiple of half its element size");
  EXPECT_THROW(SvdvalsPlan(Device::cuda(4096), DType::f64, {}), DeviceUnavailable);
}

TEST_F(LinalgArguments, Status) {
  EXPECT_REFUSED(qr(a_, q_, r_, {}, {.status = array(4, {2})}), "status must be int32");
  EXPECT_REFUSED(qr(a_, q_, r_, {}, {.status = array(4, {3}, DType::i32)}), "status must have 2 elements");
  EXPECT_REFUSED(qr(a_, q_, r_, {}, {.status = with_strides(array(4, {2}, DType::i32), {2})}),
                 "status must be contiguous");
  EXPECT_REFUSED(qr(a_, q_, r_, {}, {.status = array(2, {2}, DType::i32)}), "must not overlap");
}

TEST_F(LinalgArguments, Overlap) {
  EXPECT_REFUSED(qr(a_, a_, r_), "qr: q must not overlap a");
  EXPECT_REFUSED(matmul(a_, r_, a_), "matmul: c must not overlap a");
  EXPECT_REFUSED(svd(a_, q_, array(2, {2, 3}), r_), "must not overlap");
  EXPECT_REFUSED(qr(a_, with_strides(q_, {0, 3, 1}), r_), "q must not overlap itself");
  EXPECT_REFUSED(qr(a_, with_strides(q_, {12, 2, 1}), r_), "q must not overlap itself");
  EXPECT_EQ(std::ranges::count(memory_, 1.0), std::ssize(memory_)) << "a refused call writes nothing";

  EXPECT_NO_THROW(matmul(r_, r_, array(4, {2, 3, 3})));
  TensorView lower_half = with_strides(array(0, {3, 3}), {1, 6});
  lower_half.data = &memory_[3];
  EXPECT_NO_THROW(qr(with_strides(array(0, {3, 3}), {1, 6}), lower_half, array(2, {3, 3})));
}

TEST_F(LinalgArguments, Lists) {
  const std::vector a{array(0, {2, 2}), array(1, {3, 3})};
  const std::vector c{array(2, {2, 2}), array(3, {3, 3})};
  EXPECT_REFUSED(matmul(a, Matrices(a).first(1), c), "matmul: b must have 2 entries like a, but has 1");
  EXPECT_REFUSED(svdvals(a, std::vector({array(2, {2}), array(3, {2})})),
                 "s must have shape [3], but has [2] (at index 1)");
  EXPECT_REFUSED(qr(std::vector{a_}, std::vector{q_}, std::vector{r_}), "a must have shape [m, n]");
  EXPECT_REFUSED(matmul(a, a, std::vector({array(2, {2, 2}), array(3, {3, 3}, DType::f32)})),
                 "c must be float64");
  EXPECT_REFUSED(matmul(a, a, std::vector({array(1, {2, 2}), array(3, {3, 3})})), "c[0] must not overlap");
  EXPECT_REFUSED(matmul(a, a, std::vector({array(3, {2, 2}), array(3, {3, 3})})), "must not overlap c[");
}

TEST_F(LinalgArguments, Plans) {
  const Device cpu = Device::cpu();
  const std::vector<Block> blocks = packed(std::vector<Shape>{{2, 2}, {3, 3}});
  const std::vector<Block> colliding{{2, 2, 0, 1, 2}, {3, 3, 3, 1, 3}};
  const std::vector<Block> before_the_start{{2, 2, 0, 1, 2}, {3, 3, 1, -1, 3}};
  EXPECT_REFUSED(QrPlan(cpu, DType::i32, blocks, blocks, blocks), "must be float32, float64");
  EXPECT_REFUSED(QrPlan(cpu, DType::f64, blocks, Blocks(blocks).first(1), blocks), "q must have 2 entries");
  EXPECT_REFUSED(QrPlan(cpu, DType::f64, blocks, blocks, colliding), "qr: r[1] must not overlap r[0]");
  EXPECT_REFUSED(MatmulPlan(cpu, DType::f64, before_the_start, blocks, blocks),
                 "matmul: a must lie within a buffer");

  const QrPlan plan(cpu, DType::f64, colliding, blocks, blocks);
  EXPECT_REFUSED(plan.run(array(0, {12}), array(1, {12}), array(2, {13})),
                 "q must have at least 13 elements");
  EXPECT_REFUSED(plan.run(array(0, {12}, DType::f32), array(1, {13}), array(2, {13})), "a must be float64");
  EXPECT_REFUSED(plan.run(with_strides(array(0, {12}), {2}), array(1, {13}), array(2, {13})),
                 "a must be contiguous");
  EXPECT_REFUSED(plan.run(array(0, {12}), array(1, {13}), array(1, {13})), "must not overlap");
}

TEST_F(LinalgArguments, APlansOperandsMayBeTilesOfOneMatrix) {
  const auto tiles = [](std::int64_t row) {
    return std::vector<Block>{{2, 2, row, 1, 6}, {2, 2, row + 12, 1, 6}};
  };
  const MatmulPlan plan(Device::cpu(), DType::f64, tiles(0), tiles(4), tiles(2));
  const TensorView whole = array(0, {24});
  plan.run(whole, whole, whole);
  for (std::size_t index = 0; index < 24; ++index) EXPECT_EQ(memory_[index], index % 6 / 2 == 1 ? 2 : 1);
  TensorView moved = whole;
  moved.data = &memory_[1];
  EXPECT_REFUSED(plan.run(whole, whole, moved), "must not overlap");
}

TEST_F(LinalgArguments, TilesAreApartIfEveryPairOfThemIs) {
  std::mt19937 random(6);
  const auto below = [&](int bound) { return std::uniform_int_distribution(0, bound - 1)(random); };
  const ArgumentChecker check("test", "a", a_, Pointers::required);
  int refusals = 0;
  for (int trial = 0; trial < 600; ++trial) {
    std::vector<TensorView> tiles;
    for (int cell = 0; cell < 25; ++cell) {
      // Now and then one reaches into a neighbour, or wraps around the matrix's edge.
      const int start = 30 + cell / 5 * 60 + cell % 5 * 4 + (below(25) == 0 ? below(47) - 23 : 0);
      const TensorView tile{
          &memory_[start], DType::f64, Device::cpu(), {1 + below(3), 1 + below(4)}, {20, 1}};
      tiles.push_back(below(2) == 0 ? tile : tile.permuted({1, 0}));
    }
    std::ranges::shuffle(tiles, random);
    constexpr std::size_t kInputs = 8;
    bool meet = false;
    for (std::size_t result = kInputs; result < tiles.size(); ++result) {
      for (std::size_t other = 0; other < result; ++other)
        meet = meet || overlap(tiles[result], tiles[other]);
    }
    const auto checking = [&] {
      check_apart(check, {{"a", Matrices(tiles).first(kInputs)}}, {{"c", Matrices(tiles).subspan(kInputs)}});
    };
    refusals += meet ? 1 : 0;
    if (meet) {
      EXPECT_THAT(checking, refuses("must not overlap")) << trial;
    } else {
      EXPECT_NO_THROW(checking()) << trial;
    }
  }
  EXPECT_THAT(refusals, testing::AllOf(testing::Gt(50), testing::Lt(550)));
}

std::set<std::int64_t> bytes_of(const TensorView& view) {
  std::set<std::int64_t> bytes;
  const auto size = static_cast<std::int64_t>(size_of(view.dtype));
  for (std::int64_t index = 0; index < view.elements() * size; ++index) {
    const std::int64_t element = index / size;
    const std::int64_t offset =
        element / view.shape[1] * view.strides[0] + element % view.shape[1] * view.strides[1];
    bytes.insert(reinterpret_cast<std::intptr_t>(view.data) + offset * size + index % size);
  }
  return bytes;
}

TEST_F(LinalgArguments, OverlapAgreesWithListingTheBytes) {
  std::mt19937 random(5);
  const auto between = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  const auto any_view = [&] {
    return TensorView{&memory_[static_cast<std::size_t>(between(200, 212))],
                      between(0, 1) == 0 ? DType::f32 : DType::f64,
                      Device::cpu(),
                      {between(0, 4), between(1, 4)},
                      {between(-9, 9), between(-9, 9)}};
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const TensorView a = any_view();
    const TensorView b = any_view();
    const std::set<std::int64_t> in_a = bytes_of(a);
    EXPECT_EQ(overlap(a, b),
              std::ranges::any_of(bytes_of(b), [&](std::int64_t byte) { return in_a.contains(byte); }));
    EXPECT_TRUE(overlaps_itself(a) ||
                in_a.size() == static_cast<std::size_t>(a.elements()) * size_of(a.dtype));
  }
}

}  // namespace
}  // namespace nearlight::linalg::test
