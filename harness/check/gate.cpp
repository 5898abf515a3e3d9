#include "check/gate.hpp"

#include <fmt/format.h>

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
  Tally total{};
  for (std::int64_t at = 0; at < comparison.elements; ++at) total.add(comparison, at);
  return total;
}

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

std::optional<DType> reference_dtype(DType dtype) {
  if (dtype == DType::c64 || dtype == DType::c128) return std::nullopt;
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 ? DType::f64 : dtype;
}

Checker::Checker(Device device, StreamView stream)
    : stream_(stream), partial_tallies_(device, kMostPartialTallies * sizeof(Tally)) {}

ResultCheck Checker::check(const std::string& name, const TensorView& result, const TensorView& reference,
                           const Gate& gate) const {
  if (result.shape != reference.shape || result.strides != reference.strides ||
      reference_dtype(result.dtype) != reference.dtype) {
    throw InvalidArgument(name + ": the reference's shape, strides or dtype do not fit the result");
  }
  const DeviceScope scope(partial_tallies_.device());
  const std::int64_t elements = result.elements();
  const auto within = [&](Bound bound) {
    return tally({result.data, reference.data, result.dtype, reference.dtype, elements, bound},
                 partial_tallies_, stream_);
  };

  const Tally all = within({0, 0});
  ResultCheck check{.name = name, .relative_l2 = relative_l2(all), .largest_error = all.largest_error};
  const auto failed = [&](const Tally& by, std::int64_t count, const std::string& what) {
    check.failure = fmt::format(
        "{}: {} of {} elements {}; the worst is {} = {:.9g}, where the reference has {:.9g}", name, count,
        elements, what, to_string(index_of(by.worst_at, result)), by.worst_result, by.worst_reference);
    return check;
  };

  if (all.non_finite > 0) return failed(all, all.non_finite, "are NaN, infinite or were never written");
  if (all.outside == 0) return check;
  if (gate.exact || reference.dtype != DType::f64) return failed(all, all.outside, "differ");
  if (all.reference_squares == 0) return failed(all, all.outside, "are not zero, as all must be");
  if (gate.relative_l2) {
    const double limit = *gate.relative_l2;
    if (!(check.relative_l2 <= limit)) {
      return failed(all, all.outside,
                    fmt::format("differ, with a relative L2 error of {:.3g} against a limit of {:g}",
                                check.relative_l2, limit));
    }
    const double rms = std::sqrt(all.reference_squares / static_cast<double>(elements));
    const Bound bound{kElementAllowance * limit * rms, kElementAllowance * limit};
    if (const Tally each = within(bound); each.outside > 0) {
      return failed(each, each.outside,
                    fmt::format("err by over {:.3g} + {:.3g}·|reference|", bound.absolute, bound.relative));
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

}  // namespace nearlight::harness
