#include "task/check/rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace nearlight::harness {
namespace {

// Up to this limit a gate asks for all of float32, and a result must not look as if it came from fewer bits.
constexpr double kFullPrecisionLimit = 1e-5;
constexpr std::int64_t kFewestFullReferences = 64;
// Shares of the prominent elements. Losing a quarter of a result makes a relative L2 error of a half.
constexpr double kMostLost = 0.25;
constexpr double kMostHiddenLost = 0.01;

std::int64_t forbidden_in_both(const Tally& tally, const Gate& gate) {
  if (!gate.sol) return 0;
  return tally.same_non_finite - (gate.sol->allow_negative_inf ? tally.same_negative_infinite : 0);
}

std::int64_t compared_in(const Tally& tally, std::int64_t elements) {
  return elements - tally.same_non_finite - tally.unchanged;
}

// One result beside its reference, under each of a gate's rules in turn.
class Verification {
 public:
  Verification(const std::string& name, const TensorView& result, const Comparison& exact, const Gate& gate,
               Counter count)
      : result_(&result),
        exact_(exact),
        gate_(&gate),
        count_(std::move(count)),
        all_(count_(exact)),
        tolerated_(gate.elementwise ? count_(tolerant()) : all_),
        check_{.name = name,
               .relative_l2 = relative_l2(all_),
               .largest_error = all_.largest_error,
               .largest_relative = tolerated_.largest_relative} {}

  ResultCheck run() {
    const bool passed = is_finite() && (all_.outside == 0 || has_values());
    if (!passed && gate_->sol) check_.by_sol = by_sol();
    return check_;
  }

 private:
  [[nodiscard]] bool is_integer() const { return !is_floating(exact_.dtype); }

  [[nodiscard]] bool takes_larger() const {
    return gate_->sol && gate_->sol->format == Format::flashinfer_bench;
  }

  [[nodiscard]] Comparison within(Bound bound) const {
    Comparison made = exact_;
    made.bound = bound;
    return made;
  }

  // Just under the rms, which elements that are all of one size must reach.
  [[nodiscard]] double least_prominent() const {
    const std::int64_t compared = std::max<std::int64_t>(compared_in(all_, exact_.elements), 1);
    return 0.99 * std::sqrt(all_.change_squares / static_cast<double>(compared));
  }

  [[nodiscard]] Comparison tolerant() const {
    Comparison made = within({gate_->elementwise->atol, gate_->elementwise->rtol, takes_larger()});
    made.least_prominent = least_prominent();
    return made;
  }

  bool fail(const Tally& by, std::int64_t count, const std::string& what) {
    const bool is_complex = exact_.dtype != result_->dtype;
    const char* part = by.worst_at % 2 == 0 ? ".real" : ".imag";
    check_.failure = fmt::format(
        "{}: {} of {} {}{} {}; the worst is {}{} = {:.9g}, where the reference has {:.9g}", check_.name,
        count, exact_.elements - all_.unchanged, exact_.before == nullptr ? "" : "updated ",
        is_complex ? "real and imaginary parts" : "elements", what,
        to_string(index_of(by.worst_at / (is_complex ? 2 : 1), *result_)), is_complex ? part : "",
        by.worst_result, by.worst_reference);
    return false;
  }

  bool is_finite() {
    const bool is_masked = gate_->sol && gate_->sol->allow_negative_inf && all_.same_negative_infinite > 0;
    check_.reference_is_void =
        exact_.elements > 0 && exact_.before == nullptr && all_.finite_references == 0 && !is_masked;
    const std::int64_t forbidden = forbidden_in_both(all_, *gate_);
    if (all_.non_finite + forbidden == 0) return true;
    check_.has_nan = all_.nans > 0;
    check_.has_inf = !check_.has_nan;
    if (all_.non_finite > 0) return fail(all_, all_.non_finite, "are NaN, infinite or were never written");
    check_.failure = fmt::format(
        "{}: {} of {} elements are NaN or infinite, as in the reference; {} fails both", check_.name,
        forbidden, exact_.elements,
        format_name(gate_->sol->format == Format::kernelbench ? Format::nearlight : gate_->sol->format));
    return false;
  }

  bool has_values() {
    return is_exact_where_due() && has_norm() && has_every_change() && has_elements() && is_under_cap() &&
           is_near();
  }

  bool is_exact_where_due() {
    if (gate_->sol) return true;
    if (gate_->exact || is_integer()) return fail(all_, all_.outside, "differ");
    return all_.reference_squares > 0 || fail(all_, all_.outside, "are not zero, as all must be");
  }

  // A small update would hide under a limit on the whole. But no kernel can beat the rounding of its result.
  [[nodiscard]] double norm_limit() const {
    const double limit = *gate_->relative_l2;
    if (!gate_->of_change) return limit;
    const double change = std::sqrt(all_.change_squares / all_.reference_squares);
    return std::min(limit, std::max(limit * change, step_of(exact_.dtype)));
  }

  bool has_norm() {
    if (!gate_->relative_l2) return true;
    const double limit = norm_limit();
    if (!(check_.relative_l2 <= limit)) {
      return fail(
          all_, all_.outside,
          fmt::format("differ, with a relative L2 error of {:.3g} against a limit of {:g} ({:.1f}× the gate)",
                      check_.relative_l2, limit, check_.relative_l2 / limit));
    }
    const double rms =
        std::sqrt(all_.reference_squares / static_cast<double>(exact_.elements - all_.unchanged));
    const Bound bound{kElementAllowance * limit * rms, kElementAllowance * limit};
    // Mostly even the largest error is within it, and a second pass could find nothing.
    const Tally each = all_.largest_error <= bound.absolute ? Tally{} : count_(within(bound));
    if (each.outside > 0) {
      return fail(each, each.outside,
                  fmt::format("err by over {:.3g} + {:.3g}·|reference|", bound.absolute, bound.relative));
    }
    return limit > kFullPrecisionLimit || all_.full_results > 0 ||
           all_.full_references < kFewestFullReferences ||
           fail(all_, all_.outside,
                "differ, and the low 8 mantissa bits of all are zero, as from a narrower type");
  }

  // A row that was not updated hides under the rounding of the whole, and in the allowance for an element.
  bool has_every_change() {
    if (!gate_->of_change || exact_.before == nullptr) return true;
    Comparison changes = exact_;
    changes.least_prominent = least_prominent();
    const std::int64_t lost = count_(changes).lost;
    return lost == 0 || fail(all_, lost, "miss half or more of a change that is not small");
  }

  bool has_elements() {
    if (!gate_->elementwise) return true;
    const auto [atol, rtol, ratio] = *gate_->elementwise;
    const Tally& by = is_integer() ? all_ : tolerated_;
    if (matches(by, exact_.elements, ratio)) return true;
    return fail(by, by.outside,
                is_integer()
                    ? fmt::format("differ, and {:g}% of an integer result must be equal", 100 * ratio)
                    : fmt::format("err by over {:g} {} {:g}·|reference|, and {:g}% must not", atol,
                                  takes_larger() ? "and over" : "+", rtol, 100 * ratio));
  }

  bool is_under_cap() {
    if (!gate_->sol || all_.largest_error <= gate_->sol->error_cap.value_or(INFINITY)) return true;
    const Tally over = count_(within({*gate_->sol->error_cap, 0}));
    return fail(over, over.outside, fmt::format("err by over the cap of {:g}", *gate_->sol->error_cap));
  }

  // An atol above the values, or a matched ratio that forgives all that are not zero, tests nothing.
  bool is_near() {
    if (gate_->relative_l2 || !gate_->elementwise || all_.change_squares == 0) return true;
    check_.is_one_number = exact_.before == nullptr && is_stand_in();
    if (!check_.is_one_number && !has_lost_much()) return true;
    check_.is_only_far = true;
    if (check_.is_one_number)
      return fail(all_, all_.outside, "differ, and the result is one number throughout");
    return fail(
        all_, all_.outside,
        fmt::format("differ, and all or part of the result is hardly nearer than {}: its relative L2 error "
                    "is {:.3g}, and {} of its {} larger elements err by half or more",
                    exact_.before == nullptr ? "zeros" : "no update",
                    std::sqrt(all_.error_squares / all_.change_squares), tolerated_.lost,
                    tolerated_.prominent));
  }

  // Zeros, or one number for values that vary by more than rounding. Where the reference is one number too,
  // rtol alone must allow the difference.
  [[nodiscard]] bool is_stand_in() const {
    if (all_.varied_results > 0) return false;
    if (all_.worst_result == 0) return true;
    const double rounding = size_of(exact_.dtype) > 2 ? 1e-4 : 1e-2;
    const double mean_squares =
        all_.reference_sum * all_.reference_sum / static_cast<double>(exact_.elements);
    const bool is_one_number = 1 - (mean_squares / all_.reference_squares) <= rounding * rounding;
    return exact_.elements >= kFewestAlike &&
           check_.relative_l2 > std::max(rounding, is_one_number ? gate_->elementwise->rtol : 0);
  }

  // Counting elements finds a lost row or sample, which a norm would average away. Those outside the
  // tolerance get more room, since a tie that falls the other way loses some in an honest result.
  [[nodiscard]] bool has_lost_much() const {
    const auto exceeds = [&](std::int64_t lost, double share) {
      return lost > std::llround(std::max(share, 1 - gate_->elementwise->matched_ratio) *
                                 static_cast<double>(tolerated_.prominent));
    };
    if (exceeds(tolerated_.lost, kMostLost)) return true;
    return !is_integer() && (exceeds(tolerated_.hidden_lost, kMostHiddenLost) ||
                             tolerated_.hidden_error_squares >= kMostLost * all_.change_squares);
  }

  // That harness looks at no input, hands outputs in as zeros, and fails only zeros beyond its tolerance.
  [[nodiscard]] ResultCheck::Sol by_sol() const {
    if (exact_.before != nullptr) return ResultCheck::Sol::passes;
    Comparison comparison = tolerant();
    comparison.nan_as_zero = true;
    const Tally found = all_.nans > 0 ? count_(comparison) : tolerated_;
    const bool is_zeros = found.reference_squares > 0 && found.nonzero_results == 0;
    if (found.non_finite + forbidden_in_both(found, *gate_) > 0 || is_zeros ||
        !matches(found, exact_.elements, gate_->elementwise->matched_ratio) ||
        found.largest_error > gate_->sol->error_cap.value_or(INFINITY)) {
      return ResultCheck::Sol::fails;
    }
    return all_.nans > 0 ? ResultCheck::Sol::passes_if_unwritten : ResultCheck::Sol::passes;
  }

  const TensorView* result_;
  Comparison exact_;
  const Gate* gate_;
  Counter count_;
  Tally all_;
  Tally tolerated_;
  ResultCheck check_;
};

}  // namespace

Dims index_of(std::int64_t offset, const TensorView& tensor) {
  Dims index = tensor.shape;
  for (std::size_t axis = 0; axis < tensor.rank(); ++axis) {
    index[axis] = tensor.shape[axis] == 1 ? 0 : offset / tensor.strides[axis] % tensor.shape[axis];
  }
  return index;
}

double relative_l2(const Tally& tally) {
  if (tally.non_finite > 0) return std::numeric_limits<double>::infinity();
  return tally.error_squares == 0 ? 0 : std::sqrt(tally.error_squares / tally.reference_squares);
}

bool matches(const Tally& tally, std::int64_t elements, double ratio) {
  const auto compared = static_cast<double>(compared_in(tally, elements));
  return tally.outside == 0 || (compared - static_cast<double>(tally.outside)) / compared >= ratio;
}

ResultCheck apply_rules(const std::string& name, const TensorView& result, const Comparison& exact,
                        const Gate& gate, Counter count) {
  return Verification(name, result, exact, gate, std::move(count)).run();
}

}  // namespace nearlight::harness
