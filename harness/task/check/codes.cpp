#include "task/check/codes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "core/host_device.hpp"
#include "task/check/code_differences.hpp"
#include "task/check/rules.hpp"

namespace nearlight::harness {
namespace {

// Half of a row's values may be exact ties, which an honest kernel may all round the other way. This many
// square roots of its length more are eight deviations above that.
constexpr double kRootsAboveHalf = 4;

struct Code {
  double value = 0;
  double place = 0;  // among the type's values
};

// The elements that are wrong in one way.
struct Faults {
  std::int64_t count = 0;
  double worst_size = 0;
  CodeDifference worst{};

  void merge(const Faults& later) {
    if (count == 0 || later.worst_size > worst_size) {
      worst_size = later.worst_size;
      worst = later.worst;
    }
    count += later.count;
  }
};

struct Census {
  std::array<std::int64_t, 256> references{};  // how often each code was compared
  double error_squares = 0;
  double largest_error = 0;
  bool has_nan = false;
  Faults non_finite{};
  Faults off{};
  Faults far{};
  std::vector<CodeDifference> one_step_off{};

  void merge(const Census& later) {
    std::ranges::transform(references, later.references, references.begin(), std::plus());
    error_squares += later.error_squares;
    largest_error = std::max(largest_error, later.largest_error);
    has_nan = has_nan || later.has_nan;
    non_finite.merge(later.non_finite);
    off.merge(later.off);
    far.merge(later.far);
    one_step_off.insert(one_step_off.end(), later.one_step_off.begin(), later.one_step_off.end());
  }
};

class CodeComparison {
 public:
  CodeComparison(const TensorView& result, const void* reference, const void* before,
                 const NarrowFloat* narrow, StreamView stream)
      : layout_(narrow == nullptr ? result : narrow->unpacked(result)),
        arrays_{static_cast<const std::uint8_t*>(result.data), static_cast<const std::uint8_t*>(reference),
                static_cast<const std::uint8_t*>(before), layout_.elements(),
                narrow == nullptr ? 8 : narrow->bits()},
        stream_(stream) {
    for (unsigned code = 0; code < 1U << arrays_.bits; ++code) {
      const double whole = result.dtype == DType::i8 && code >= 128 ? code - 256.0 : code;
      codes_.at(code) =
          narrow == nullptr ? Code{whole, whole} : Code{narrow->value_of(code), narrow->place_of(code)};
    }
  }

  [[nodiscard]] ResultCheck judge(const std::string& name, std::optional<double> share) const {
    const Census all = count();
    std::int64_t compared = 0;
    std::int64_t finite = 0;
    double reference_squares = 0;
    for (std::size_t code = 0; code < codes_.size(); ++code) {
      const std::int64_t times = all.references.at(code);
      const double value = codes_.at(code).value;
      compared += times;
      if (!std::isfinite(value)) continue;
      finite += times;
      reference_squares += static_cast<double>(times) * value * value;
    }
    const bool is_update = arrays_.held != nullptr;
    ResultCheck check{
        .name = name,
        .relative_l2 = all.error_squares == 0 ? 0 : std::sqrt(all.error_squares / reference_squares),
        .largest_error = all.largest_error,
        .has_nan = all.has_nan,
        .has_inf = all.non_finite.count > 0 && !all.has_nan,
        .reference_is_void = compared > 0 && finite == 0 && !is_update};
    const auto fail = [&](const Faults& by, std::int64_t among, const std::string& what) {
      check.failure = fmt::format(
          "{}: {} of {} {}elements {}; the worst is {} = {:.9g}, where the reference has {:.9g}", name,
          by.count, among, is_update ? "updated " : "", what, to_string(index_of(by.worst.at, layout_)),
          codes_.at(by.worst.found).value, codes_.at(by.worst.wanted).value);
    };
    if (all.non_finite.count > 0) {
      check.relative_l2 = INFINITY;
      fail(all.non_finite, compared, "are NaN, infinite or were never written");
    } else if (!share) {
      if (all.off.count > 0) fail(all.off, compared, "differ");
    } else if (all.far.count > 0) {
      fail(all.far, compared, "are codes more than one step off");
    } else if (static_cast<double>(all.off.count) > std::ceil(*share * static_cast<double>(compared))) {
      fail(all.off, compared, fmt::format("are codes one step off, and only {:g}% may be", 100 * *share));
    } else if (const auto row = biased_row(all.one_step_off)) {
      fail(row->first, row->second, "of one row or slice are codes one step off, more than ties explain");
    }
    return check;
  }

 private:
  void add(Census& census, const CodeDifference& difference) const {
    const Code& one = codes_.at(difference.found);
    const Code& other = codes_.at(difference.wanted);
    if (one.place == other.place || (std::isnan(one.value) && std::isnan(other.value))) return;
    if (!std::isfinite(one.value) || !std::isfinite(other.value)) {
      census.has_nan = census.has_nan || std::isnan(one.value) || std::isnan(other.value);
      census.non_finite.merge({1, 0, difference});
      return;
    }
    const double error = std::abs(one.value - other.value);
    const double steps = std::abs(one.place - other.place);
    census.error_squares += error * error;
    census.largest_error = std::max(census.largest_error, error);
    census.off.merge({1, steps, difference});
    if (steps > 1) {
      census.far.merge({1, steps, difference});
    } else {
      census.one_step_off.push_back(difference);
    }
  }

  [[nodiscard]] Census count() const {
    if (!layout_.device.is_cuda()) return count_on_host(arrays_);
#if NEARLIGHT_HAS_CUDA
    if (auto found = find_code_differences(arrays_, layout_.device, stream_)) {
      std::ranges::sort(found->list, {}, &CodeDifference::at);
      Census all{.references = found->references};
      for (const CodeDifference& difference : found->list) add(all, difference);
      return all;
    }
#endif
    CodeArrays copies = arrays_;
    std::vector<Buffer> memory;
    for (const std::uint8_t** side : {&copies.found, &copies.wanted, &copies.held}) {
      if (*side == nullptr) continue;
      const Buffer& copy =
          memory.emplace_back(Device::cpu(), static_cast<std::size_t>(copies.elements) * copies.bits / 8);
      copy_bytes(copy.data(), Device::cpu(), *side, layout_.device, copy.bytes(), stream_);
      *side = static_cast<const std::uint8_t*>(copy.data());
    }
    synchronize(layout_.device);
    return count_on_host(copies);
  }

  [[nodiscard]] Census count_on_host(const CodeArrays& codes) const {
    constexpr std::int64_t kPiece = 1 << 20;
    std::vector<Census> pieces(static_cast<std::size_t>(ceil_div(codes.elements, kPiece)));
#pragma omp parallel for if (pieces.size() > 1)
    for (std::int64_t first = 0; first < codes.elements; first += kPiece) {
      Census piece;
      for (std::int64_t at = first; at < std::min(first + kPiece, codes.elements); ++at) {
        const std::uint8_t found = code_at(codes.found, codes.bits, at);
        const std::uint8_t wanted = code_at(codes.wanted, codes.bits, at);
        if (found == wanted && codes.held != nullptr && found == code_at(codes.held, codes.bits, at))
          continue;
        ++piece.references.at(wanted);
        if (found != wanted) add(piece, {at, found, wanted});
      }
      pieces[static_cast<std::size_t>(first / kPiece)] = std::move(piece);
    }
    Census all;
    for (const Census& piece : pieces) all.merge(piece);
    return all;
  }

  // A share of the whole would hide a row. For each axis, this tries the stretches of memory that one of its
  // steps spans, and the slices across it. It returns the faults of the first that has too many, and its
  // size.
  [[nodiscard]] std::optional<std::pair<Faults, std::int64_t>> biased_row(
      const std::vector<CodeDifference>& off) const {
    if (off.empty()) return std::nullopt;
    for (std::size_t axis = 0; axis < layout_.rank(); ++axis) {
      if (layout_.shape[axis] == 1) continue;
      const std::int64_t stride = layout_.strides[axis];
      for (const std::int64_t groups : {layout_.elements() / stride, layout_.shape[axis]}) {
        const std::int64_t size = layout_.elements() / groups;
        const double most =
            (static_cast<double>(size) / 2) + (kRootsAboveHalf * std::sqrt(static_cast<double>(size)));
        if (most >= static_cast<double>(std::min(size, std::ssize(off)))) continue;
        std::vector<Faults> faults(static_cast<std::size_t>(groups));
        for (const CodeDifference& one : off)
          faults[static_cast<std::size_t>(one.at / stride % groups)].merge({1, 1, one});
        const Faults worst = std::ranges::max(faults, {}, &Faults::count);
        if (static_cast<double>(worst.count) > most) return std::pair(worst, size);
      }
    }
    return std::nullopt;
  }

  TensorView layout_;
  CodeArrays arrays_;
  StreamView stream_;
  std::array<Code, 256> codes_{};
};

}  // namespace

ResultCheck check_codes(const std::string& name, const TensorView& result, const TensorView& reference,
                        const Gate& gate, const void* before, StreamView stream) {
  return CodeComparison(result, reference.data, before, gate.narrow, stream).judge(name, gate.codes);
}

}  // namespace nearlight::harness
