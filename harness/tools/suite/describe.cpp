#include "tools/suite/describe.hpp"

#include <algorithm>
#include <sstream>

#include "base/files.hpp"
#include "base/text.hpp"
#include "task/catalog.hpp"
#include "tools/suite/scaffold.hpp"

namespace nearlight::harness {
namespace {

using Row = std::vector<std::string>;

std::string columns(const std::vector<Row>& rows) {
  std::vector<std::size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t at = 0; at < row.size(); ++at)
      widths[at] = std::max(widths[at], printable(row[at]).size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t at = 0; at < row.size(); ++at) {
      const std::string cell = printable(row[at]);
      line += cell + std::string(widths[at] + 2 - cell.size(), ' ');
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string spelt(double number) {
  std::ostringstream stream;
  stream.precision(4);
  stream << number;
  return stream.str();
}

std::string describe_gate(const Gate& gate) {
  Row parts;
  if (gate.exact) parts.emplace_back("exact");
  if (gate.relative_l2) parts.push_back("relative L2 error up to " + spelt(*gate.relative_l2));
  if (gate.of_change) parts.back() += " of the change";
  if (gate.relative_l2 && gate.rounded) parts.back() += ", from the reference rounded to the result's dtype";
  if (gate.codes) {
    parts.push_back("up to " + spelt(100 * *gate.codes) + "% of codes one step off");
  } else if (gate.elementwise) {
    parts.push_back(spelt(100 * gate.elementwise->matched_ratio) + "% of elements within rtol " +
                    spelt(gate.elementwise->rtol) + " and, in case 1, atol " + spelt(gate.elementwise->atol));
  }
  for (const Measure& measure : gate.measures)
    parts.push_back(measure.name + " up to " + spelt(measure.limit));
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : "; ") + part;
  return text;
}

// What the shape and the gate's line do not tell.
std::string remarks_on(const ArgumentSpec& spec, const Case& first) {
  std::string text;
  if (const auto own = first.own_gates.find(spec.name); own != first.own_gates.end())
    text += ", " + describe_gate(own->second);
  if (spec.strides != row_major_strides(spec.shape)) text += ", strides " + to_string(spec.strides);
  if (spec.limit) text += ", relative L2 error up to " + spelt(*spec.limit);
  return text;
}

Row describe_argument(const std::string& kind, const ArgumentSpec& spec, const Case& first) {
  return {spec.in_place ? "in place" : kind, spec.name, dtype_name(spec),
          spec.scalar
              ? "= " + (spec.dtype == DType::i64 ? std::to_string(static_cast<std::int64_t>(*spec.scalar))
                                                 : spelt(*spec.scalar))
              : to_string(spec.shape) + remarks_on(spec, first)};
}

// No speed-up is claimed for a solution in PyTorch or CUB, which is one of the task's peers.
const char* kind_of_solution(const Task& task) {
  const auto has = [&](const char* file) { return std::filesystem::exists(task.folder / file); };
  return has("solution.py") || has("peer_cub.cu") ? "peer" : "own";
}

}  // namespace

bool is_about(const Task& task, const std::string& word) {
  return word == task.family || word == task.folder.parent_path().filename() ||
         std::ranges::count(task.keywords, word) > 0 ||
         ('-' + short_name(task) + '-').find('-' + word + '-') != std::string::npos;
}

std::string list_tasks(std::span<const Task> tasks) {
  std::vector<Row> rows{{"family", "task", "solution", "description"}};
  for (const Task& task : tasks)
    rows.push_back({task.family, short_name(task), kind_of_solution(task), task.description});
  return columns(rows);
}

Json list_as_json(std::span<const Task> tasks) {
  JsonArray items;
  for (const Task& task : tasks) {
    items.push_back(object_of({{"name", short_name(task)},
                               {"family", task.family},
                               {"keywords", task.keywords},
                               {"description", task.description},
                               {"solution", kind_of_solution(task)},
                               {"folder", task.folder.lexically_relative(installed_tasks()).string()}}));
  }
  return items;
}

std::string describe_task(const Task& task) {
  const Case& first = task.cases.front();
  const std::string fast_gate =
      task.fast_limit ? "; with --precision fast, relative L2 error up to " + spelt(*task.fast_limit) : "";
  std::string text = columns({{"task", task.name},
                              {"what", task.description},
                              {"folder", task.folder.string()},
                              {"gate", describe_gate(first.gate) + fast_gate},
                              {"baseline", task.cuda_baseline}});
  for (const std::string& regime : first.regimes)
    text += (&regime == first.regimes.data() ? "regimes   " : ", ") + regime;
  if (!first.regimes.empty()) text += '\n';

  std::vector<Row> arguments{{"argument", "name", "dtype", "in case 1"}};
  for (const ArgumentSpec& spec : first.inputs) arguments.push_back(describe_argument("input", spec, first));
  for (const ArgumentSpec& spec : first.outputs)
    arguments.push_back(describe_argument("output", spec, first));
  std::vector<Row> cases{{"case", "axes", "MB", "use"}};
  for (const Case& spec : task.cases) {
    cases.push_back({std::to_string(spec.number), spec.label, spelt(static_cast<double>(spec.bytes) / 1e6),
                     std::string(spec.timed ? "timed" : "checked") + (spec.quick ? ", quick" : "")});
  }
  text += '\n' + columns(arguments) + '\n' + columns(cases);

  if (!std::filesystem::exists(task.folder / "instruction.md")) return text;
  text += '\n';
  const std::string own = read_text_file(task.folder / "instruction.md", 1);
  std::istringstream instruction(is_installed(task) ? with_shared_rules(own) : own);
  for (std::string line; std::getline(instruction, line);) {
    if (line.ends_with('\r')) line.pop_back();
    const bool is_comment = line.starts_with("<!--") && line.find("-->") + 3 == line.size();
    if (!is_comment) text += printable_lines(line) + '\n';
  }
  return text;
}

}  // namespace nearlight::harness
