#include <algorithm>
#include <limits>
#include <numbers>
#include <thread>

#include "linalg/batches.hpp"
#include "ops/linalg/medium/medium.hpp"
#include "ops/linalg/vendor/vendor.hpp"

namespace nearlight::linalg::test {
namespace {

constexpr std::array<std::int64_t, 12> kExtents{0, 1, 2, 3, 5, 10, 31, 32, 33, 50, 64, 65};
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST(LapackRatios, CountErrorsInUnitsOfRounding) {
  const HostMatrix unit = harness::identity(2, 2);
  const HostMatrix a{2, 2, {4, 0, 0, 2}};
  const HostMatrix skewed{2, 2, {1, 0, 0x1p-40, 1}};
  const HostMatrix s{2, 1, {4, 2}};
  EXPECT_EQ(harness::qr_ratios(DType::f64, a, unit, {2, 2, {4, 0, 0x1p-40, 2}}).residual, 1024);
  EXPECT_EQ(harness::qr_ratios(DType::f64, a, skewed, a).orthogonality, 4096);
  EXPECT_EQ(harness::qr_ratios(DType::f64, a, unit, {2, 2, {-4, 1e-99, 0, {2, 1e-99}}}).broken_conventions,
            3);
  EXPECT_TRUE(std::isnan(harness::qr_ratios(DType::f64, a, unit, {2, 2, {kNan, 0, 0, 2}}).residual));

  const harness::SvdRatios off = harness::svd_ratios(DType::f32, a, unit, {2, 1, {4, 2 + 0x1p-10}}, unit);
  EXPECT_EQ(off.residual, 1024);
  EXPECT_EQ(off.values, 1024);
  EXPECT_EQ(harness::svd_ratios(DType::f64, a, unit, s, skewed).orthogonality, 2048);
  EXPECT_EQ(harness::svd_ratios(DType::f64, a, {2, 2, {-1, 0, 0, {0, 1}}}, s, unit).broken_conventions, 2);
  EXPECT_EQ(harness::values_ratio(DType::f64, unit, {2, 1, {1, 1 + 0x1p-52}}), kInfinity);
}

/// The hard inputs, at whatever shapes the derived suite gives.
class HardInputs : public OnEveryTarget {
 protected:
  template <class Maker>
  void expect_right_at(const std::vector<Shape>& shapes, const Maker& make) {
    HostMatrices inputs;
    for (const Shape shape : shapes) inputs.push_back(rounded(make(shape.rows, shape.columns)));
    expect_all_methods_right(inputs, {});
  }

  void rank_deficient(const std::vector<Shape>& shapes) {
    const auto filled = [](auto entry) {
      return
          [entry](std::int64_t rows, std::int64_t columns) { return HostMatrix::of(rows, columns, entry); };
    };
    const auto expect = [&](const char* kind, const auto& make) {
      SCOPED_TRACE(kind);
      expect_right_at(shapes, make);
    };
    expect("zero", filled([](auto, auto) { return 0.0; }));
    expect("ones", filled([](auto, auto) { return 1.0; }));
    expect("one entry",
           filled([](auto row, auto column) { return row == 2 && column == 1 ? Complex(-3, 4) : 0.0; }));
    expect("rank one", [&](auto rows, auto columns) { return of_rank(rows, columns, 1); });
    expect("half rank",
           [&](auto rows, auto columns) { return of_rank(rows, columns, std::min(rows, columns) / 2); });
    expect("zero and equal columns", [&](auto rows, auto columns) {
      const HostMatrix full = gaussian(rows, columns);
      return HostMatrix::of(rows, columns, [&](auto row, auto column) {
        return column % 3 == 0 ? 0.0 : full(row, column / 3);
      });
    });
  }

  void graded_spectrum(const std::vector<Shape>& shapes) {
    expect_right_at(shapes, [&](auto rows, auto columns) { return graded(rows, columns, 1e-12); });
    SCOPED_TRACE("columns and rows that fall off beyond the squares' range");
    for (const bool by_rows : {false, true}) {
      expect_right_at(shapes, [&](auto rows, auto columns) {
        const HostMatrix full = gaussian(rows, columns);
        return HostMatrix::of(rows, columns, [&](auto row, auto column) {
          const double part =
              by_rows ? static_cast<double>(row) / rows : static_cast<double>(column) / columns;
          return full(row, column) * std::exp2((is_double() ? -1000 : -120) * part);
        });
      });
    }
  }

  /// A DFT matrix, or for a real dtype a Hartley matrix; and the identity.
  void equal_singular_values(const std::vector<Shape>& shapes) {
    expect_right_at(shapes, [&](auto rows, auto columns) {
      const std::int64_t period = std::max(rows, columns);
      return HostMatrix::of(rows, columns, [&](auto row, auto column) {
        const Complex root =
            std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(row * column % period) / period);
        return is_complex(dtype()) ? root : root.real() + root.imag();
      });
    });
    expect_right_at(shapes, harness::identity);
  }

  void extreme_norms(const std::vector<Shape>& shapes) {
    for (const int sign : {1, -1}) {
      SCOPED_TRACE(sign);
      expect_right_at(shapes, [&](auto rows, auto columns) {
        return harness::shifted(gaussian(rows, columns), sign * (is_double() ? 970 : 103));
      });
    }
  }

  static void expect_only_nan(const Factors& factors, std::size_t index) {
    for (const HostMatrices* part : {&factors.left, &factors.values, &factors.right}) {
      EXPECT_TRUE(std::ranges::all_of((*part)[index].entries,
                                      [](Complex entry) { return std::isnan(entry.real()); }));
    }
  }

  void one_of_three_not_finite(Shape shape, Form form) {
    HostMatrices poisoned = gaussians({shape, shape, shape});
    poisoned[0](shape.rows - 1, shape.columns - 1) = kNan;
    poisoned[1](0, shape.columns - 1) = is_complex(dtype()) ? Complex(1, -kInfinity) : Complex(-kInfinity);
    std::ranges::fill(poisoned[2].entries, is_double() ? 0x1.8p1023 : 0x1.8p127);  // its results overflow
    for (const HostMatrix& bad : poisoned) {
      HostMatrices inputs = gaussians({shape, shape, shape});
      inputs[1] = bad;
      for (const Method method : kMethods) {
        const Factors factors = factorize(method, inputs, {.form = form});
        expect_factors_of(method, inputs[0], factors, 0);
        expect_factors_of(method, inputs[2], factors, 2);
        EXPECT_EQ(factors.status[1], Status::not_finite);
        expect_only_nan(factors, 1);
      }
    }
  }

#if NEARLIGHT_HAS_CUDA
  static void run_medium(Job job, const EqualFactorizations& batch, const FactorizationOperands& operands,
                         const DeviceProperties& properties) {
    const medium::Waves waves = medium::schedule(job, batch, properties);
    const Buffer workspace(device(), medium::workspace_bytes(waves));
    medium::factorize(job, waves, operands, properties, {{}, workspace.data(), workspace.bytes()});
    synchronize(device());
  }

  /// The SVD that `run` gives for a batch of one and its operands.
  template <class Run>
  static Factors svd_by(const HostMatrix& input, const Run& run) {
    const std::int64_t rank = std::min(input.rows, input.columns);
    const Placed a(GetParam(), HostMatrices{input}, Layout::column_major);
    const Placed u(GetParam(), std::vector<Shape>{{input.rows, rank}}, Layout::column_major);
    const Placed s({device(), real_dtype(dtype())}, std::vector<Shape>{{rank, 1}}, Layout::column_major);
    const Placed vh(GetParam(), std::vector<Shape>{{rank, input.columns}}, Layout::column_major);
    const Buffer status(device(), sizeof(Status));
    run(EqualFactorizations{1,
                            {static_cast<std::int32_t>(input.rows),
                             static_cast<std::int32_t>(input.columns),
                             0,
                             {0, 1, input.rows},
                             {0, 1, input.rows},
                             {0, 1, rank}}},
        FactorizationOperands{a.buffer().data, u.buffer().data, vh.buffer().data, s.buffer().data,
                              static_cast<std::int32_t*>(status.data())});
    Factors factors{u.read(), s.read(), vh.read(), {Status::ok}};
    copy_bytes(factors.status.data(), Device::cpu(), status.data(), device(), sizeof(Status));
    synchronize(device());
    return factors;
  }
#endif
};

class SmallFactorization : public HardInputs {
 protected:
  const std::vector<Shape> shapes_{{4, 4}, {13, 7}, {7, 13}, {32, 32}, {50, 33}, {65, 65}};
};
NEARLIGHT_ON_EVERY_TARGET(SmallFactorization);

TEST_P(SmallFactorization, EveryShapeInOneRaggedBatch) {
  std::vector<Shape> shapes;
  for (const std::int64_t rows : kExtents) {
    for (const std::int64_t columns : kExtents) shapes.push_back({rows, columns});
  }
  expect_all_methods_right(gaussians(shapes), {});
}

TEST_P(SmallFactorization, EveryExtentInEqualBatches) {
  for (const std::int64_t extent : kExtents) {
    for (const Shape shape : {Shape{extent, extent}, Shape{extent, 5}, Shape{5, extent}}) {
      const std::vector<Shape> shapes(extent <= 10 ? 11 : 2, shape);
      expect_all_methods_right(gaussians(shapes), {Form::equal, Layout::row_major, Layout::row_major});
    }
  }
}

TEST_P(SmallFactorization, UpTo128) {
  expect_all_methods_right(gaussians({{128, 128}, {105, 105}, {80, 80}, {128, 3}, {17, 127}, {97, 64}}), {});
  expect_all_methods_right({graded(100, 128, 1e-12), of_rank(100, 128, 1)}, {.form = Form::equal});
}

TEST_P(SmallFactorization, ManyTinyMatrices) {
  expect_all_methods_right(gaussians(std::vector<Shape>(301, {4, 4})), {.form = Form::equal});
}

TEST_P(SmallFactorization, AnEmptyBatch) {
  for (const Form form : {Form::list, Form::plan}) expect_all_methods_right({}, {.form = form});
  const auto none = [](DType of, const Dims& shape) {
    return TensorView::row_major(nullptr, of, device(), shape);
  };
  const TensorView s = none(real_dtype(dtype()), {0, 3});
  EXPECT_NO_THROW(qr(none(dtype(), {0, 5, 3}), none(dtype(), {0, 5, 3}), none(dtype(), {0, 3, 3})));
  EXPECT_NO_THROW(svd(none(dtype(), {0, 5, 3}), none(dtype(), {0, 5, 3}), s, none(dtype(), {0, 3, 3})));
  EXPECT_NO_THROW(svdvals(none(dtype(), {0, 5, 3}), s));
}

TEST_P(SmallFactorization, RankDeficient) { rank_deficient(shapes_); }
TEST_P(SmallFactorization, Graded) { graded_spectrum(shapes_); }
// The condition decides how a long column's left vectors are made orthonormal.
TEST_P(SmallFactorization, EveryCondition) {
  HostMatrices inputs;
  for (int bits = 0; bits <= (is_double() ? 44 : 14); bits += 2)
    inputs.push_back(rounded(graded(bits % 4 == 0 ? 40 : 75, 37, std::exp2(-bits))));
  expect_right(Method::svd, inputs, {});
}

TEST_P(SmallFactorization, EqualSingularValues) { equal_singular_values(shapes_); }
TEST_P(SmallFactorization, ExtremeNorms) { extreme_norms(shapes_); }

TEST_P(SmallFactorization, OneOfThreeNotFinite) {
  one_of_three_not_finite({4, 4}, Form::equal);
  one_of_three_not_finite({9, 14}, Form::list);
  one_of_three_not_finite({40, 33}, Form::plan);
}

TEST_P(SmallFactorization, EveryLayoutFormAndOp) {
  std::size_t turn = 0;
  for (const Form form : kForms) {
    for (const Layout layout : kLayouts) {
      const std::vector<Shape> shapes(2, turn % 2 == 0 ? Shape{9, 6} : Shape{6, 9});
      expect_all_methods_right(gaussians(shapes),
                               {form, layout, kLayouts[(turn + turn / 5) % 5], kOps[turn % 4]});
      ++turn;
    }
  }
}

TEST_P(SmallFactorization, RandomBatches) {
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    const How how{one_of(kForms), one_of(kLayouts), one_of(kLayouts), one_of(kOps)};
    const std::int64_t most = one_of(std::array{4, 9, 20, 40});
    HostMatrices inputs;
    Shape shape;
    for (std::int64_t left = between(1, 5); left > 0; --left) {
      if (inputs.empty() || how.form != Form::equal) shape = {between(1, most), between(1, most)};
      const std::int64_t kind = between(0, 2);
      const HostMatrix matrix = kind == 0   ? gaussian(shape.rows, shape.columns)
                                : kind == 1 ? graded(shape.rows, shape.columns, std::pow(0.1, between(0, 18)))
                                            : of_rank(shape.rows, shape.columns, between(0, 3));
      inputs.push_back(rounded(harness::shifted(matrix, static_cast<int>(between(-60, 60)))));
    }
    expect_right(one_of(kMethods), inputs, how);
  }
}

// These columns have two entries of exactly the same magnitude, which the ratios' check lets either win.
TEST_P(SmallFactorization, TheFirstLargestEntryFixesTheGauge) {
  const Factors factors = factorize(Method::svd, {{5, 1, {0, 1, -4, 4, 2}}, {5, 1, {0, 1, 4, -4, 2}}}, {});
  EXPECT_GT(factors.left[0](2, 0).real(), 0);
  EXPECT_GT(factors.left[1](2, 0).real(), 0);
  EXPECT_NEAR(factors.right[0](0, 0).real(), -1, 1e-6);
  EXPECT_NEAR(factors.right[1](0, 0).real(), 1, 1e-6);
}

TEST_P(SmallFactorization, BatchAxesThatDoNotMerge) {
  for (const std::int64_t outer : {2, 7}) {  // a launch for each, and a table
    const HostMatrices inputs = gaussians(std::vector<Shape>(outer * 3, {5, 4}));
    const Placed a(GetParam(), inputs, Layout::row_major);
    const Placed u(GetParam(), std::vector<Shape>(inputs.size(), {5, 4}), Layout::row_major);
    const Placed s({device(), real_dtype(dtype())}, std::vector<Shape>(inputs.size(), {4, 1}),
                   Layout::row_major);
    const Placed vh(GetParam(), std::vector<Shape>(inputs.size(), {4, 4}), Layout::row_major);
    const Placed status({device(), DType::i32}, std::vector<Shape>{{outer, 3}}, Layout::row_major);
    const auto as = [](const Placed& placed, const Dims& shape) {
      return TensorView::row_major(placed.buffer().data, placed.buffer().dtype, device(), shape);
    };
    svd(as(a, {3, 1, outer, 5, 4}).permuted({2, 1, 0, 3, 4}), as(u, {outer, 1, 3, 5, 4}),
        as(s, {outer, 1, 3, 4}), as(vh, {outer, 1, 3, 4, 4}), {}, {.status = as(status, {outer, 1, 3})});
    Factors factors{u.read(), s.read(), vh.read(), std::vector<Status>(inputs.size())};
    copy_bytes(factors.status.data(), Device::cpu(), status.buffer().data, device(),
               inputs.size() * sizeof(Status));
    synchronize(device());
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      expect_factors_of(Method::svd, inputs[index % 3 * outer + index / 3], factors, index);
    }
  }
}

TEST_P(SmallFactorization, APlanRunsOnOtherDataAndWithTheCallersWorkspace) {
  const std::vector<Shape> shapes{{14, 14}, {28, 28}, {20, 20}, {7, 7}, {1, 1}, {120, 120}};
  const std::vector<Block> blocks = packed(shapes);
  const QrPlan plan(device(), dtype(), blocks, blocks, blocks);
  const Buffer workspace(device(), plan.workspace_bytes());
  for (int round = 0; round < 2; ++round) {
    const HostMatrices inputs = gaussians(shapes);
    const Placed a(GetParam(), inputs, Layout::column_major);
    const Placed q(GetParam(), shapes, Layout::column_major);
    const Placed r(GetParam(), shapes, Layout::column_major);
    plan.run(a.buffer(), q.buffer(), r.buffer(), {{}, workspace.data(), workspace.bytes()});
    const Factors factors{q.read(), {}, r.read(), std::vector<Status>(shapes.size())};
    for (std::size_t index = 0; index < shapes.size(); ++index)
      expect_factors_of(Method::qr, inputs[index], factors, index);
  }
}

TEST_P(SmallFactorization, TheSquareFactorOfAnEmptyMatrixCountsInTheWorkspace) {
  const auto bytes_for = [&](std::int64_t columns) {
    return factorize_workspace_bytes(Method::qr_complete,
                                     TensorView::row_major(nullptr, dtype(), device(), {128, columns}));
  };
  EXPECT_EQ(bytes_for(0), bytes_for(1));
}

TEST_P(SmallFactorization, TheSameBitsEveryTime) {
  const HostMatrices inputs = gaussians({{3, 3}, {20, 31}, {45, 40}});
  for (const Method method : {Method::qr, Method::svd}) {
    const Factors first = factorize(method, inputs, {});
    const Factors second = factorize(method, inputs, {});
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      EXPECT_TRUE(first.left[index].entries == second.left[index].entries);
      EXPECT_TRUE(first.right[index].entries == second.right[index].entries);
    }
  }
}

class LargeFactorization : public HardInputs {
 protected:
  const std::vector<Shape> shapes_{{130, 130}, {200, 17}, {40, 129}};
};
NEARLIGHT_ON_EVERY_TARGET(LargeFactorization);

TEST_P(LargeFactorization, BesideSmallAndEmptyOnes) {
  const HostMatrices inputs =
      gaussians({{105, 105}, {224, 224}, {184, 184}, {80, 80}, {16, 16}, {0, 300}, {1, 300}, {1100, 2}});
  expect_all_methods_right(inputs, {.form = Form::list});
}

TEST_P(LargeFactorization, EqualBatches) {
  expect_all_methods_right(gaussians(std::vector<Shape>(9, {131, 8})), {.form = Form::equal});
  expect_all_methods_right(gaussians(std::vector<Shape>(2, {67, 140})), {.form = Form::equal});
}

TEST_P(LargeFactorization, ColumnsInTheRegistersOfSeveralWarps) {
  expect_all_methods_right(gaussians({{513, 19}, {11, 1025}, {4096, 3}, {8192, 2}, {8193, 2}}), {});
}

TEST_P(LargeFactorization, TallerThanSharedMemoryHolds) {
  expect_all_methods_right(gaussians({{40000, 3}, {2, 20000}}), {});
}

TEST_P(LargeFactorization, EveryLayoutAndOp) {
  for (std::size_t turn = 0; turn < kLayouts.size(); ++turn) {
    expect_all_methods_right(gaussians({{133, 10}, {10, 133}}),
                             {Form::plan, kLayouts[turn], kLayouts[(turn + 1) % 5], kOps[turn % 4]});
  }
}

TEST_P(LargeFactorization, RankDeficient) { rank_deficient(shapes_); }
TEST_P(LargeFactorization, Graded) { graded_spectrum(shapes_); }
TEST_P(LargeFactorization, EqualSingularValues) { equal_singular_values(shapes_); }
TEST_P(LargeFactorization, ExtremeNorms) { extreme_norms(shapes_); }
TEST_P(LargeFactorization, OneOfThreeNotFinite) { one_of_three_not_finite({129, 20}, Form::equal); }

TEST_P(LargeFactorization, FromSeveralThreads) {
  const HostMatrices inputs = gaussians({{140, 20}, {12, 12}, {20, 140}});
  const auto work = [&] { expect_all_methods_right(inputs, {.form = Form::list}); };
  const std::array<std::jthread, 3> threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

#if NEARLIGHT_HAS_CUDA
TEST_P(LargeFactorization, TheLargestForNearlightsKernels) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU has this limit";
  const HostMatrices inputs{rounded(graded(512, 512, 1e-10))};
  for (const Method method : {Method::qr, Method::svd}) expect_right(method, inputs, {});
}

TEST_P(LargeFactorization, VeryTallQrsByWindowsOrCusolver) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU has cuSOLVER";
  // In complex128, the second goes to cuSOLVER unless it is in a plan.
  for (const int rows : {8193, 4097}) {
    for (const Form form : kForms) expect_right(Method::qr, gaussians({{rows, 65}}), {.form = form});
  }
}

TEST_P(LargeFactorization, HardInputsThroughCusolver) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU has cuSOLVER";
  const int exponent = is_double() ? 970 : 103;
  expect_all_methods_right(
      {gaussian(513, 520), HostMatrix::of(513, 513, [](auto, auto) { return 0.0; }),
       rounded(harness::shifted(graded(520, 513, 1e-12), exponent)),
       rounded(harness::shifted(of_rank(513, 513, 1), -exponent)), gaussian(140, 3), gaussian(3, 3)},
      {});
  HostMatrices spoilt{gaussian(513, 513)};
  spoilt[0](512, 0) = kNan;
  for (const Method method : kMethods) {
    const Factors factors = factorize(method, spoilt, {});
    EXPECT_EQ(factors.status[0], Status::not_finite);
    expect_only_nan(factors, 0);
  }
}

TEST_P(LargeFactorization, QrIterationTakesOverWhereJacobiGivesUp) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU tries Jacobi's method";
  for (const Shape shape : {Shape{150, 130}, Shape{130, 150}}) {
    const HostMatrix input = gaussian(shape.rows, shape.columns);
    const Factors factors = svd_by(input, [](const auto& batch, const auto& operands) {
      vendor::factorize({Method::svd, dtype()}, batch, operands, device(), {}, [] {}, /*most_sweeps=*/1);
    });
    expect_factors_of(Method::svd, input, factors, 0);
  }
}

TEST_P(LargeFactorization, TheWorkspaceDoesNotGrowWithTheBatch) {
  const TensorView a = TensorView::row_major(nullptr, dtype(), device(), {100'000, 256, 256});
  EXPECT_LE(factorize_workspace_bytes(Method::svd, a), properties_of(device()).memory_bytes / 16);
}

TEST_P(LargeFactorization, OnLessOfAGpuThanItsScheduleExpects) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU has multiprocessors";
  DeviceProperties larger = properties_of(device());
  larger.multiprocessors *= 8;
  const HostMatrix input = gaussian(150'000, 9);
  const Factors factors = svd_by(input, [&](const auto& batch, const auto& operands) {
    run_medium({Method::svd, dtype()}, batch, operands, larger);
  });
  expect_factors_of(Method::svd, input, factors, 0);
}

TEST_P(LargeFactorization, AnIterationThatGivesUpLeavesOnlyNan) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU tries Jacobi's method";
  for (const Shape shape : {Shape{130, 70}, Shape{20, 130}}) {
    const Factors factors =
        svd_by(gaussian(shape.rows, shape.columns), [](const auto& batch, const auto& operands) {
          run_medium({Method::svd, dtype(), /*most_sweeps=*/1}, batch, operands, properties_of(device()));
        });
    EXPECT_EQ(factors.status[0], Status::not_converged);
    expect_only_nan(factors, 0);
  }
}

TEST_P(SmallFactorization, AnIterationThatGivesUpLeavesOnlyNan) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU tries Jacobi's method";
  for (const Method method : {Method::svd, Method::svd_full, Method::polar, Method::eigh}) {
    const HostMatrix input = gaussian(method == Method::svd ? 30 : 24, 24);
    const Factors factors = svd_by(input, [&](const auto& batch, const auto& operands) {
      small::factorize({method, dtype(), /*most_sweeps=*/1}, batch, operands, properties_of(device()), {});
    });
    EXPECT_EQ(factors.status[0], Status::not_converged);
    expect_only_nan(factors, 0);
  }
}
#endif

}  // namespace
}  // namespace nearlight::linalg::test
