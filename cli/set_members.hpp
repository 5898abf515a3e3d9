// The members of a set, which are names or folders of tasks, and the order in which jobs take them.
#pragma once

#include <string>
#include <vector>

#include "task/task.hpp"

namespace nearlight::cli {

/// Those that cannot be read are named when their turn comes.
std::vector<harness::Task> readable_tasks(const std::vector<std::string>& members,
                                          const std::string& precision);

/// For a line of progress. `bench all` has the installed tasks by their whole paths.
std::string label_of(const std::string& member);

/// So that no job is left with a long task at the end.
std::vector<std::string> longest_first(const std::vector<std::string>& members);

/// Every `parts`-th case of a member, from the `first`.
struct Portion {
  std::string member;
  std::size_t first = 0;
  std::size_t parts = 1;
};

/// A few cases each, of the members with the most to compile first.
std::vector<Portion> portions_to_prepare(const std::vector<std::string>& members);

}  // namespace nearlight::cli
