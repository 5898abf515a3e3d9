// Inference that reads the parameters as they are, with no copy of a weight. It serves the Python package.
#pragma once

#include <cstddef>
#include <optional>

#include "ops/convnext/problem.hpp"

namespace nearlight::convnext::direct {

class Inference {
 public:
  /// Nothing where these kernels do not take the call, or where folding the weights first would be quicker.
  /// Otherwise it checks the arguments as `forward` does.
  static std::optional<Inference> of(const ForwardArguments& arguments, const Options& options);

  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const Context& context) const;

 private:
  Inference(Device device, const ForwardProblem& problem, const ParameterPointers<const void>& parameters)
      : device_(device), problem_(problem), parameters_(parameters) {}

  Device device_;
  ForwardProblem problem_;
  ParameterPointers<const void> parameters_;
};

}  // namespace nearlight::convnext::direct
