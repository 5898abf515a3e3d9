// The terminal's report, in pieces that are printed as a run goes. Each ends with a newline.
#pragma once

#include <span>
#include <string>

#include "eval/result.hpp"

namespace nearlight::harness {

class Table {
 public:
  /// `cases` are those that will get a row.
  explicit Table(std::span<const Case> cases);

  [[nodiscard]] std::string heading(const Evaluation& evaluation) const;
  [[nodiscard]] std::string row(const CaseResult& result) const;
  [[nodiscard]] static std::string summary(const Evaluation& evaluation);

 private:
  std::size_t label_width_ = 4;
};

}  // namespace nearlight::harness
