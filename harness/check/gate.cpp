#include "check/gate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "check/tally.hpp"
#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

Tally tally(const Comparison& comparison, [[maybe_unused]] const Buffer& partials,
            [[maybe_unused]] StreamView stream) {
#if NEARLIGHT_HAS_CUDA
  if (partials.device().is_cuda()) return tally_on_gpu(comparison, partials.data(), stream);
#endif
  constexpr std::int64_t kPiece = 1 << 16;
  std::vector<Tally> pieces(static_cast<std::size_t>(ceil_div(comparison.elements, kPiece)));
#pragma omp parallel for if (pieces.size() > 4)
  for (std::int64_t first = 0; first < comparison.elements; first += kPiece) {
    Tally piece{};
    for (std::int64_t at = first; at < std::min(first + kPiece, comparison.elements); ++at)
      piece.add(comparison, at);
    pieces[static_cast<std::size_t>(first / kPiece)] = piece;
  }
  Tally total{};
  for (const Tally& piece : pieces) total.merge(piece);
  return total;
}

// A complex number is compared as its two parts.
DType part_of(DType dtype) {
  if (dtype == DType::c64) return DType::f32;
  return dtype == DType::c128 ? DType::f64 : dtype;
}

// Up to this limit a gate asks for all of float32, and a result must not look as if it came from fewer bits.
constexpr double kFullPrecisionLimit = 1e-5;
constexpr std::int64_t kFewestFullReferences = 64;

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

}  // namespace

DType widened(DType dtype) {
  if (dtype == DType::c64) return DType::c128;
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 ? DType::f64 : dtype;
}

Checker::Checker(Device device, StreamView stream)
    : stream_(stream), partial_tallies_(device, kMostPartialTallies * sizeof(Tally)) {}

ResultCheck Checker::check(const std::string& name, const TensorView& result, const TensorView& reference,
                           const Gate& gate) const {
  if (result.shape != reference.shape || result.strides != reference.strides ||
      (reference.dtype != result.dtype && reference.dtype != widened(result.dtype))) {
    throw InvalidArgument(name + ": the reference's shape, strides or dtype do not fit the result");
  }
  const DeviceScope scope(partial_tallies_.device());
  const DType part = part_of(result.dtype);
  const std::int64_t parts = part == result.dtype ? 1 : 2;
  const std::int64_t elements = parts * result.elements();
  const auto within = [&](Bound bound) {
    return tally({result.data, reference.data, part, part_of(reference.dtype), elements, bound, gate.rounded},
                 partial_tallies_, stream_);
  };

  const Tally all = within({0, 0});
  ResultCheck check{.name = name, .relative_l2 = relative_l2(all), .largest_error = all.largest_error};
  const auto failed = [&](const Tally& by, std::int64_t count, const std::string& what) {
    check.failure = fmt::format(
        "{}: {} of {} {} {}; the worst is {}{} = {:.9g}, where the reference has {:.9g}", name, count,
        elements, parts == 1 ? "elements" : "real and imaginary parts", what,
        to_string(index_of(by.worst_at / parts, result)),
        parts == 1 ? "" : (by.worst_at % 2 == 0 ? ".real" : ".imag"), by.worst_result, by.worst_reference);
    return check;
  };

  if (all.non_finite > 0) return failed(all, all.non_finite, "are NaN, infinite or were never written");
  if (all.outside == 0) return check;
  if (gate.exact || widened(part) != DType::f64) return failed(all, all.outside, "differ");
  if (all.reference_squares == 0) return failed(all, all.outside, "are not zero, as all must be");
  if (gate.relative_l2) {
    const double limit = *gate.relative_l2;
    if (!(check.relative_l2 <= limit)) {
      return failed(
          all, all.outside,
          fmt::format("differ, with a relative L2 error of {:.3g} against a limit of {:g} ({:.1f}× the gate)",
                      check.relative_l2, limit, check.relative_l2 / limit));
    }
    const double rms = std::sqrt(all.reference_squares / static_cast<double>(elements));
    const Bound bound{kElementAllowance * limit * rms, kElementAllowance * limit};
    if (const Tally each = within(bound); each.outside > 0) {
      return failed(each, each.outside,
                    fmt::format("err by over {:.3g} + {:.3g}·|reference|", bound.absolute, bound.relative));
    }
    if (limit <= kFullPrecisionLimit && all.full_results == 0 &&
        all.full_references >= kFewestFullReferences) {
      return failed(all, all.outside,
                    "differ, and the low 8 mantissa bits of all are zero, as from a narrower type");
    }
  }
  if (gate.elementwise) {
    const auto [atol, rtol, matched_ratio] = *gate.elementwise;
    const Tally each = within({atol, rtol});
    if (static_cast<double>(elements - each.outside) / static_cast<double>(elements) < matched_ratio) {
      return failed(each, each.outside,
                    fmt::format("err by over {:g} + {:g}·|reference|, and {:g}% must not", atol, rtol,
                                100 * matched_ratio));
    }
  }
  return check;
}

ResultCheck Checker::check(const Measure& measure, const TensorView& values) const {
  std::vector<double> found(static_cast<std::size_t>(values.elements()));
  copy_bytes(found.data(), Device::cpu(), values.data, values.device, found.size() * sizeof(double), stream_);
  synchronize(values.device);
  ResultCheck check{.name = measure.name, .limit = measure.limit};
  const auto size = [](double value) { return std::isnan(value) ? INFINITY : std::abs(value); };
  const auto worst = std::ranges::max_element(found, {}, size);
  if (worst == found.end()) return check;
  check.largest_error = size(*worst);
  const auto over = std::ranges::count_if(found, [&](double value) { return size(value) > measure.limit; });
  if (over > 0) {
    check.failure = fmt::format(
        "{}: {} of {} values are NaN or over the limit of {:g}; the worst is {} = {:.4g}", measure.name, over,
        found.size(), measure.limit, to_string(index_of(worst - found.begin(), values)), *worst);
  }
  return check;
}

}  // namespace nearlight::harness
