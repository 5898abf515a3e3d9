#include "core/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

#include "core/host_device.hpp"

namespace nearlight {
namespace {

// Beyond every address space, and small enough that a few such numbers add up without overflow.
constexpr std::int64_t kFurthest = std::int64_t{1} << 60U;

bool multiply_within_reach(std::int64_t a, std::int64_t b, std::int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product > -kFurthest && product < kFurthest;
}

/// Any of 0, step, …, most · step.
struct Term {
  std::int64_t step = 0;
  std::int64_t most = 0;
};

void add_term(std::vector<Term>& terms, Term term) {
  if (term.step == 0 || term.most == 0) return;
  if (const auto same = std::ranges::find(terms, term.step, &Term::step); same != terms.end()) {
    same->most += term.most;
  } else {
    terms.push_back(term);
  }
}

/// Whether the terms, whose steps descend and which reach `reach` together, can add up to `target`.
bool can_add_up(std::span<const Term> terms, std::int64_t reach, std::int64_t target, int& tries_left) {
  if (terms.empty()) return target == 0;
  const Term term = terms.front();
  const std::int64_t rest = reach - term.step * term.most;
  const std::int64_t most = std::min(term.most, target / term.step);
  for (std::int64_t times = ceil_div(std::max<std::int64_t>(target - rest, 0), term.step); times <= most;
       ++times) {
    --tries_left;
    if (tries_left < 0 || can_add_up(terms.subspan(1), rest, target - times * term.step, tries_left))
      return true;
  }
  return false;
}

}  // namespace

std::optional<ByteRange> byte_range(const TensorView& view) {
  const auto element_bytes = static_cast<std::int64_t>(size_of(view.dtype));
  std::int64_t elements = 1;
  bool empty = false;
  for (const std::int64_t extent : view.shape) {
    empty = empty || extent == 0;
    if (!multiply_within_reach(elements, std::max<std::int64_t>(extent, 1), elements)) return std::nullopt;
  }
  if (empty) return ByteRange{};

  std::int64_t below = 0;
  std::int64_t above = element_bytes;
  for (std::size_t axis = 0; axis < view.rank(); ++axis) {
    std::int64_t reach = 0;
    if (!multiply_within_reach(view.shape[axis] - 1, view.strides[axis], reach) ||
        !multiply_within_reach(reach, element_bytes, reach)) {
      return std::nullopt;
    }
    (reach < 0 ? below : above) += reach;
    if (above - below >= kFurthest) return std::nullopt;
  }
  // Without the tag that some processors keep in a pointer's top bits.
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(view.data) % kFurthest);
  return ByteRange{address + below, address + above};
}

bool overlaps_itself(const TensorView& view) {
  if (view.elements() == 0) return false;
  for (std::size_t axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] == 1) continue;
    const std::int64_t stride = std::abs(view.strides[axis]);
    std::int64_t reach_of_smaller = 0;
    for (std::size_t other = 0; other < view.rank(); ++other) {
      if (other == axis || view.shape[other] == 1 || std::abs(view.strides[other]) > stride) continue;
      reach_of_smaller += std::abs(view.strides[other]) * (view.shape[other] - 1);
    }
    if (stride <= reach_of_smaller) return true;
  }
  return false;
}

bool overlap(const TensorView& a, const TensorView& b) {
  const ByteRange a_range = *byte_range(a);
  const ByteRange b_range = *byte_range(b);
  if (!a_range.meets(b_range)) return false;

  // They overlap if a walk up from a's lowest byte can meet a walk down from b's highest.
  std::vector<Term> terms;
  for (const TensorView* view : {&a, &b}) {
    const auto element_bytes = static_cast<std::int64_t>(size_of(view->dtype));
    add_term(terms, {1, element_bytes - 1});
    for (std::size_t axis = 0; axis < view->rank(); ++axis) {
      if (view->shape[axis] == 1) continue;
      add_term(terms, {std::abs(view->strides[axis]) * element_bytes, view->shape[axis] - 1});
    }
  }
  std::ranges::sort(terms, std::ranges::greater(), &Term::step);
  const std::int64_t reach = (a_range.end - a_range.begin - 1) + (b_range.end - b_range.begin - 1);
  int tries_left = 1 << 20U;
  return can_add_up(terms, reach, b_range.end - 1 - a_range.begin, tries_left);
}

}  // namespace nearlight
