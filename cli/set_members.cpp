#include "set_members.hpp"

#include <algorithm>
#include <map>

#include "evaluation_flags.hpp"
#include "task/catalog.hpp"

namespace nearlight::cli {
namespace {

using CaseCount = std::size_t (*)(const harness::Task&);

std::size_t timed_cases(const harness::Task& task) {
  return std::ranges::count_if(task.cases, &harness::Case::timed);
}

// Peers compile for the timed cases only, and a solution in Python for all.
std::size_t compiled_cases(const harness::Task& task) {
  std::error_code ignored;
  return std::filesystem::exists(task.folder / "solution.py", ignored) ? task.cases.size()
                                                                       : timed_cases(task);
}

// Cases, and then the bytes of the formula, which tell roughly how long it compiles.
using Length = std::pair<std::size_t, std::uintmax_t>;

Length length_of(const harness::Task& task, CaseCount cases) {
  std::error_code absent;
  const std::uintmax_t bytes = std::filesystem::file_size(task.folder / "reference.py", absent);
  return {cases(task), absent ? 0 : bytes};
}

// This order also parts the tasks of a family, which may all need much memory.
std::multimap<Length, std::string, std::greater<>> by_length(const std::vector<std::string>& members,
                                                             CaseCount cases) {
  std::multimap<Length, std::string, std::greater<>> sorted;
  for (const std::string& member : members) {
    const std::vector<harness::Task> found = readable_tasks({member}, "accurate");
    sorted.emplace(found.empty() ? Length{} : length_of(found.front(), cases), member);
  }
  return sorted;
}

}  // namespace

std::vector<harness::Task> readable_tasks(const std::vector<std::string>& members,
                                          const std::string& precision) {
  std::vector<harness::Task> tasks;
  for (const std::string& member : members) {
    try {
      const auto [name, mode] = name_and_precision(member, precision);
      tasks.push_back(in_mode(harness::find_outline(name), mode));
    } catch (const InvalidArgument&) {
      continue;
    } catch (const std::filesystem::filesystem_error&) {
      continue;
    }
  }
  return tasks;
}

std::string label_of(const std::string& member) {
  const std::string installed = (harness::installed_tasks() / "").string();
  return member.starts_with(installed) ? member.substr(installed.size()) : member;
}

std::vector<std::string> longest_first(const std::vector<std::string>& members) {
  std::vector<std::string> sorted;
  for (const auto& [length, member] : by_length(members, timed_cases)) sorted.push_back(member);
  return sorted;
}

std::vector<Portion> portions_to_prepare(const std::vector<std::string>& members) {
  constexpr std::size_t kCasesAtOnce = 3;
  std::vector<Portion> portions;
  for (const auto& [length, member] : by_length(members, compiled_cases)) {
    const std::size_t parts = std::max<std::size_t>((length.first + kCasesAtOnce - 1) / kCasesAtOnce, 1);
    for (std::size_t first = 0; first < parts; ++first) portions.push_back({member, first, parts});
  }
  return portions;
}

}  // namespace nearlight::cli
