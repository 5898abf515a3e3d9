#include "task/task.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/field.hpp"
#include "base/files.hpp"

namespace nearlight::harness {
namespace {

// Shares of quantized codes. Truncating in place of rounding moves half of them.
constexpr double kUsualCodesOff = 0.01;
constexpr double kMostCodesOff = 0.1;

std::int64_t read_extent(const Field& field, const Axes& axes) {
  std::int64_t value = 0;
  if (field.value().is_string()) {
    const std::string& text = field.text();
    value = field.blame([&] { return evaluate_expression(text, axes); });
  } else {
    value = field.integer();
  }
  if (value < 0) field.fail(fmt::format("must not be negative, but is {}", value));
  return value;
}

// `order` lists the axes from the slowest in memory to the fastest.
Dims read_strides(const Field& order, const Dims& shape) {
  std::vector<std::int64_t> axes;
  for (const Field& item : order.items()) axes.push_back(item.integer());
  std::vector<std::int64_t> all(shape.size());
  std::iota(all.begin(), all.end(), 0);
  if (!std::is_permutation(axes.begin(), axes.end(), all.begin(), all.end())) {
    order.fail(fmt::format("must list each of the shape's {} axes once, counting from 0", shape.size()));
  }
  Dims strides = shape;
  std::int64_t stride = 1;
  for (std::size_t place = axes.size(); place-- > 0;) {
    const auto axis = static_cast<std::size_t>(axes[place]);
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

Dims read_shape(const Field& field, const Axes& axes) {
  std::vector<std::int64_t> extents;
  for (const Field& item : field.items()) extents.push_back(read_extent(item, axes));
  if (!is_within_limit(Dims(extents)))
    field.fail(fmt::format("has over 2^40 elements at {}", describe(axes)));
  return Dims(extents);
}

ArgumentSpec read_argument(const Field& field, const Axes& axes) {
  const Field dtype = field.at("dtype");
  const std::string& dtype_name = dtype.text();
  ArgumentSpec spec{.name = field.at("name").text()};
  dtype.blame([&] { set_dtype(spec, dtype_name); });
  if (const auto value = field.find("value")) {
    field.allow_only({"name", "dtype", "value"});
    if (spec.dtype != DType::f64 && spec.dtype != DType::i64) dtype.fail("a scalar is float64 or int64");
    spec.scalar =
        spec.dtype == DType::f64
            ? value->number()
            : static_cast<double>(value->value().is_string() ? read_extent(*value, axes) : value->integer());
    if (spec.dtype == DType::i64 && std::abs(*spec.scalar) >= 0x1p53) value->fail("must be below 2^53");
    return spec;
  }
  field.allow_only({"name", "dtype", "shape", "order", "gate", "limit", "in_place", "widen", "compare"});
  if (const auto flag = field.find("in_place")) spec.in_place = flag->flag();
  if (const auto flag = field.find("widen")) spec.widen = flag->flag();
  if (const auto flag = field.find("compare")) spec.compare = flag->flag();
  if (const auto limit = field.find("limit")) spec.limit = limit->non_negative();
  spec.shape = read_shape(field.at("shape"), axes);
  const auto order = field.find("order");
  spec.strides = order ? read_strides(*order, spec.shape) : row_major_strides(spec.shape);
  return spec;
}

void read_arguments(const Field& kernel, Case& result) {
  std::set<std::string> names;
  const auto read = [&](const Field& item) {
    ArgumentSpec spec = read_argument(item, result.axes);
    if (!names.insert(spec.name).second) item.fail(fmt::format("two arguments are named '{}'", spec.name));
    return spec;
  };
  for (const Field& item : kernel.at("inputs").items()) result.inputs.push_back(read(item));
  for (const Field& item : kernel.at("outputs").items()) {
    const ArgumentSpec& spec = result.outputs.emplace_back(read(item));
    if (spec.scalar) item.fail("an output has a shape, not a value");
  }
  if (result.outputs.empty()) kernel.at("outputs").fail("a task needs at least one output");
}

ElementwiseGate read_elementwise(const Field& field, const Field& of_case) {
  field.allow_only({"kind", "atol", "rtol", "matched_ratio"});
  const auto case_atol = of_case.find("atol");
  if (!case_atol && !field.find("atol"))
    of_case.fail("neither this case nor the elementwise gate has an 'atol'");
  ElementwiseGate gate{.atol = (case_atol ? *case_atol : field.at("atol")).non_negative(),
                       .rtol = field.at("rtol").non_negative()};
  if (const auto ratio = field.find("matched_ratio")) {
    gate.matched_ratio = ratio->number();
    if (gate.matched_ratio <= 0 || gate.matched_ratio > 1) ratio->fail("must be above 0 and at most 1");
  }
  return gate;
}

std::vector<Measure> read_measures(const Field& field, const Axes& axes) {
  std::vector<Measure> measures;
  for (const Field& item : field.items()) {
    item.allow_only({"name", "shape", "limit"});
    const auto shape = item.find("shape");
    measures.push_back(
        {item.at("name").text(), shape ? read_shape(*shape, axes) : Dims{}, item.at("limit").non_negative()});
  }
  if (measures.empty()) field.fail("a check needs at least one measure");
  return measures;
}

double read_code_share(const Field& field) {
  field.allow_only({"kind", "share"});
  const auto share = field.find("share");
  if (share && share->non_negative() > kMostCodesOff)
    share->fail(fmt::format("must be at most {}", kMostCodesOff));
  return share ? share->number() : kUsualCodesOff;
}

std::vector<Field> parts_of(const Field& gate) {
  return gate.value().is_array() ? gate.items() : std::vector{gate};
}

Gate read_gate(const Field& field, const Field& of_case, const Axes& axes) {
  Gate gate;
  std::set<std::string> kinds;
  for (const Field& part : parts_of(field)) {
    const std::string kind = part.at("kind").text();
    if (!kinds.insert(kind).second) part.fail(fmt::format("the kind '{}' is given twice", kind));
    if (kind == "exact") {
      part.allow_only({"kind"});
      gate.exact = true;
    } else if (kind == "relative_l2") {
      part.allow_only({"kind", "limit", "fast_limit", "rounded"});
      if (const auto rounded = part.find("rounded")) gate.rounded = rounded->flag();
      gate.relative_l2 = part.at("limit").non_negative();
    } else if (kind == "change") {
      part.allow_only({"kind", "limit"});
      gate.relative_l2 = part.at("limit").non_negative();
      gate.of_change = gate.rounded = true;
    } else if (kind == "codes") {
      gate.codes = read_code_share(part);
    } else if (kind == "elementwise") {
      gate.elementwise = read_elementwise(part, of_case);
    } else if (kind == "check") {
      part.allow_only({"kind", "measures"});
      gate.measures = read_measures(part.at("measures"), axes);
    } else {
      part.fail(fmt::format(
          "unknown kind '{}'; expected exact, relative_l2, change, codes, elementwise or check", kind));
    }
  }
  if (kinds.empty()) field.fail("a task needs at least one gate");
  if (kinds.contains("change") && kinds.contains("relative_l2"))
    field.fail("the kind 'change' stands in place of 'relative_l2'");
  if (gate.codes && kinds.size() > 1 + kinds.count("check"))
    field.fail("the kind 'codes' goes only with 'check'");
  return gate;
}

bool holds_codes(const ArgumentSpec& output) {
  return output.dtype == DType::i8 || output.dtype == DType::u8;
}

void read_gates(const Field& kernel, const Field& of_case, Case& result) {
  Gate& gate = result.gate = read_gate(kernel.at("gate"), of_case, result.axes);
  if (of_case.find("atol") && !gate.elementwise) of_case.at("atol").fail("needs an elementwise gate");
  // For bytes, a tolerance of one step can only mean codes.
  const auto is_byte = [](const ArgumentSpec& output) {
    return holds_codes(output) && output.narrow_dtype.empty();
  };
  if (gate.elementwise && gate.elementwise->atol == 1 && gate.elementwise->rtol == 0 && !gate.exact &&
      std::ranges::all_of(result.outputs, is_byte))
    gate.codes = kUsualCodesOff;
  const std::vector<Field> items = kernel.at("outputs").items();
  for (std::size_t index = 0; index < items.size(); ++index) {
    const ArgumentSpec& output = result.outputs[index];
    if (const auto own = items[index].find("gate")) {
      if (!gate.compares() || !output.compare || output.limit)
        own->fail(
            "an output's gate replaces the task's comparison, so it goes with neither 'limit' nor "
            "'compare = false', and the task's gate must compare");
      for (const Field& part : parts_of(*own)) {
        if (part.find("fast_limit") || part.find("measures"))
          part.fail("only the task's gate has a fast mode or a check");
      }
      result.own_gates[output.name] = read_gate(*own, of_case, result.axes);
    }
    const Gate used = result.gate_of(index).value_or(Gate{});
    if (used.codes && !holds_codes(output))
      items[index].fail(
          "the kind 'codes' is for 8-bit and 4-bit types; give this output a 'gate' of its own");
    if (used.of_change && !output.in_place)
      items[index].fail(
          "the kind 'change' is for an output with 'in_place = true'; give this one a 'gate' of its own");
  }
}

// For a gate that `read_gate` has accepted.
std::optional<double> read_fast_limit(const Field& gate) {
  for (const Field& part : parts_of(gate)) {
    const auto limit = part.find("fast_limit");
    if (!limit) continue;
    if (!(limit->number() > part.at("limit").number())) limit->fail("must be above 'limit'");
    return limit->number();
  }
  return std::nullopt;
}

void check_own_limits(const Field& kernel, const Gate& gate) {
  for (const Field& item : kernel.at("inputs").items()) {
    if (const auto limit = item.find("limit")) limit->fail("only an output has a limit");
    for (const char* key : {"gate", "in_place", "widen", "compare"}) {
      if (const auto flag = item.find(key)) flag->fail("only an output has this key");
    }
  }
  for (const Field& item : kernel.at("outputs").items()) {
    if (item.find("limit") && !gate.relative_l2) item.at("limit").fail("needs a relative_l2 gate");
    if (const auto compare = item.find("compare"); compare && !compare->flag() && gate.measures.empty())
      compare->fail("nothing would judge this output; add a gate of the kind 'check'");
  }
}

PublishedTimes read_published(const Field& field) {
  field.allow_only({"baseline_us", "bound_us"});
  PublishedTimes times;
  if (const auto time = field.find("baseline_us")) times.baseline_us = time->non_negative();
  if (const auto time = field.find("bound_us")) times.bound_us = time->non_negative();
  return times;
}

std::vector<std::string> read_regimes(const Field& field) {
  constexpr std::size_t kMostRegimes = 32;  // a draw's seed has 12 bits for its number
  std::vector<std::string> regimes;
  for (const Field& item : field.items()) {
    const std::string& name = item.text();
    if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") != std::string::npos)
      item.fail("a regime's name is made of lower-case letters, digits, - and _");
    if (std::ranges::count(regimes, name) > 0) item.fail(fmt::format("the regime '{}' is given twice", name));
    if (regimes.size() == kMostRegimes)
      field.fail(fmt::format("a task has at most {} regimes", kMostRegimes));
    regimes.push_back(name);
  }
  return regimes;
}

Case read_case(const Field& field, const Field& kernel) {
  Case result;
  for (const Field& entry : field.entries()) {
    if (entry.key() == "timed") {
      result.timed = entry.flag();
    } else if (entry.key() == "quick") {
      result.quick = entry.flag();
    } else if (entry.key() == "published") {
      result.published = read_published(entry);
    } else if (entry.key() != "atol") {
      result.axes.push_back({entry.key(), read_extent(entry, result.axes)});
    }
  }
  result.label = describe(result.axes);
  if (const auto shared = kernel.find("axes")) {
    for (const Field& entry : shared->entries()) {
      if (!extent_of(result.axes, entry.key()))
        result.axes.push_back({entry.key(), read_extent(entry, result.axes)});
    }
  }
  read_arguments(kernel, result);
  result.bytes = read_extent(kernel.at("bytes"), result.axes);
  if (const auto flops = kernel.find("flops")) result.flops = read_extent(*flops, result.axes);
  read_gates(kernel, field, result);
  check_own_limits(kernel, result.gate);
  if (const auto regimes = kernel.find("regimes")) result.regimes = read_regimes(*regimes);
  return result;
}

FlopsDtype read_flops_dtype(const Field& field) {
  const auto* found = std::ranges::find(kFlopsDtypeNames, field.text());
  if (found == kFlopsDtypeNames.end())
    field.fail(fmt::format("expected one of {}", fmt::join(kFlopsDtypeNames, ", ")));
  return static_cast<FlopsDtype>(found - kFlopsDtypeNames.begin());
}

void read_kernel(const Field& kernel, Task& task) {
  kernel.allow_only({"axes", "inputs", "outputs", "bytes", "flops", "flops_dtype", "gate", "regimes",
                     "baseline", "peers_on_request", "published_by", "cases"});
  task.cpu_baseline = task.cuda_baseline = "the task's own";
  if (const auto baseline = kernel.find("baseline")) {
    baseline->allow_only({"cpu", "cuda"});
    if (const auto name = baseline->find("cpu")) task.cpu_baseline = name->text();
    if (const auto name = baseline->find("cuda")) task.cuda_baseline = name->text();
  }
  if (const auto dtype = kernel.find("flops_dtype")) task.flops_dtype = read_flops_dtype(*dtype);
  if (const auto waiting = kernel.find("peers_on_request")) task.peers_on_request = waiting->flag();
  if (const auto source = kernel.find("published_by")) task.published_by = source->text();
  for (const Field& item : kernel.at("cases").items()) {
    task.cases.push_back(read_case(item, kernel));
    task.cases.back().number = task.cases.size();
  }
  if (task.cases.empty()) kernel.at("cases").fail("a task needs at least one case");
  task.fast_limit = read_fast_limit(kernel.at("gate"));
}

}  // namespace

bool is_within_limit(const Dims& shape) {
  std::int64_t elements = 1;
  return std::all_of(shape.begin(), shape.end(), [&](std::int64_t extent) {
    return !__builtin_mul_overflow(elements, std::max<std::int64_t>(extent, 1), &elements) &&
           elements <= kMostElements;
  });
}

std::optional<Gate> Case::gate_of(std::size_t output) const {
  if (!gate.compares() || !outputs[output].compare) return std::nullopt;
  const auto found = own_gates.find(outputs[output].name);
  Gate own = found == own_gates.end() ? gate : found->second;
  own.narrow = find_narrow_float(outputs[output].narrow_dtype);
  if (outputs[output].limit) own.relative_l2 = outputs[output].limit;
  return own;
}

Gate Case::gate_of_input(std::size_t input) const {
  const ArgumentSpec& spec = inputs[input];
  if (!gate.codes) return gate;
  if (holds_codes(spec)) return {.codes = gate.codes, .narrow = find_narrow_float(spec.narrow_dtype)};
  return {.relative_l2 = usual_limit(spec.dtype)};
}

Task load_task(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "task.toml";
  const Field root = Field::from_toml(file, read_text_file(file, 1));
  // Later versions of Harbor's schema 1 only add keys.
  const Field version = root.at("schema_version");
  if (!version.text().starts_with("1.") || version.text() == "1.0") {
    version.fail(fmt::format("expected \"1.1\" or a later 1.x, but found \"{}\"", version.text()));
  }
  const Field name = root.at("task").at("name");
  Task task{.folder = folder, .name = name.text()};
  if (std::count(task.name.begin(), task.name.end(), '/') != 1 || task.name.starts_with('/') ||
      task.name.ends_with('/')) {
    name.fail("expected the form \"org/name\"");
  }
  if (const auto description = root.at("task").find("description")) task.description = description->text();
  // Harbor leaves the metadata free, and `task check` says what is wrong with the keywords.
  const auto family = root.at("metadata").find("family");
  task.family =
      family && family->value().is_string() ? family->text() : folder.parent_path().filename().string();
  if (const auto words = root.at("task").find("keywords"); words && words->value().is_array()) {
    for (const Field& word : words->items()) {
      if (word.value().is_string()) task.keywords.push_back(word.text());
    }
  }
  read_kernel(root.at("metadata").at("kernel"), task);
  return task;
}

// Float32 problems count as 16-bit ones: a kernel may well meet their tolerance with such products.
FlopsDtype flops_dtype_of(const Task& task) {
  if (task.definition.empty() || task.cases.empty()) return task.flops_dtype.value_or(FlopsDtype::bfloat16);
  Specs floats = task.cases.front().inputs;
  if (std::ranges::any_of(floats, [](const ArgumentSpec& input) { return !input.narrow_dtype.empty(); }))
    return FlopsDtype::float8;
  std::erase_if(floats, [](const ArgumentSpec& input) { return input.scalar || !is_floating(input.dtype); });
  const auto is_wide = [](const ArgumentSpec& input) { return part_of(input.dtype) == DType::f64; };
  return !floats.empty() && std::ranges::all_of(floats, is_wide) ? FlopsDtype::float64 : FlopsDtype::bfloat16;
}

Task in_fast_mode(Task task) {
  if (!task.fast_limit) {
    throw InvalidArgument(task.name +
                          " has no fast mode, as its gate has no 'fast_limit'; leave out --precision fast");
  }
  task.fast = true;
  for (Case& spec : task.cases) spec.gate.relative_l2 = task.fast_limit;
  return task;
}

}  // namespace nearlight::harness
