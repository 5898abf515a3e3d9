#pragma once

#include <optional>
#include <string>

#include "nearlight/runtime.hpp"
#include "nearlight/tensor.hpp"

namespace nearlight::harness {

/// At least `matched_ratio` of the elements are within atol + rtol·|reference|.
struct ElementwiseGate {
  double atol = 0;
  double rtol = 0;
  double matched_ratio = 1;
};

/// A result must pass every part. Whatever the gate, integers must be exact, NaN and Inf may stand only where
/// the reference has the same, and where the reference is all zeros the result must be too.
struct Gate {
  bool exact = false;
  /// Also bounds each element's error, by kElementAllowance · limit · (rms of the reference + |reference|).
  std::optional<double> relative_l2{};
  std::optional<ElementwiseGate> elementwise{};
};

/// A norm alone lets single elements be wrong. An honest result at the norm's limit has a few errors of six
/// deviations among millions, in rows whose scale is several times the rms; this leaves room for those.
inline constexpr double kElementAllowance = 64;

struct ResultCheck {
  std::string name{};
  double relative_l2 = 0;
  double largest_error = 0;
  std::string failure{};  ///< empty if the result passed
};

/// The dtype of the reference for a result of `dtype`, or nothing if such results cannot be checked.
std::optional<DType> reference_dtype(DType dtype);

/// Compares results where they lie, so that only statistics travel to the host.
class Checker {
 public:
  Checker(Device device, StreamView stream);

  /// Both tensors are dense, with the same shape and strides. It runs in stream order, and waits.
  [[nodiscard]] ResultCheck check(const std::string& name, const TensorView& result,
                                  const TensorView& reference, const Gate& gate) const;

 private:
  StreamView stream_;
  Buffer partial_tallies_;
};

}  // namespace nearlight::harness
