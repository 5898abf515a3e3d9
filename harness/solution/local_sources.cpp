#include "solution/local_sources.hpp"

#include <algorithm>
#include <set>
#include <sstream>

#include "nearlight/error.hpp"
#include "support/files.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostSources = 1024;
constexpr std::size_t kLargestSourceMib = 16;

// A header is looked for beside the file that includes it, and from the top.
std::vector<fs::path> headers_in(const std::string& line, const fs::path& folder) {
  const std::size_t hash = line.find_first_not_of(" \t");
  if (hash == std::string::npos || line[hash] != '#') return {};
  const std::size_t word = line.find_first_not_of(" \t", hash + 1);
  const std::size_t open = line.find('"');
  if (word == std::string::npos || line.compare(word, 7, "include") != 0 || open == std::string::npos)
    return {};
  const fs::path name = line.substr(open + 1, line.find('"', open + 1) - open - 1);
  return {folder / name, name};
}

// Python with a line for each statement that may be an import, and without comments.
std::string python_statements(const std::string& content) {
  std::string statements;
  std::istringstream lines(content);
  bool in_names = false;
  for (std::string line; std::getline(lines, line);) {
    line = line.substr(0, line.find_first_of("#\r"));
    const bool continued = line.ends_with('\\');
    if (continued) line.pop_back();
    const bool opens =
        line.find("import (") != std::string::npos || line.find("import(") != std::string::npos;
    // A quote ends the names too, or those words in a string would swallow the lines below.
    in_names = (in_names || opens) && line.find_first_of(")\"'") == std::string::npos;
    std::ranges::replace_if(line, [](char letter) { return letter == ';' || letter == ':'; }, '\n');
    statements += line + (in_names || continued ? ' ' : '\n');
  }
  return statements;
}

// In "from a.b import c", each of a, a.b and a.b.c may be a module or a package.
std::vector<fs::path> modules_in(std::string line, const fs::path& folder) {
  std::ranges::replace_if(
      line, [](char letter) { return letter == ',' || letter == '(' || letter == ')'; }, ' ');
  std::istringstream words(line);
  std::string keyword;
  std::string package;
  words >> keyword;
  if (keyword == "from") words >> package >> keyword;
  if (keyword != "import") return {};
  const std::size_t dots = std::min(package.find_first_not_of('.'), package.size());
  fs::path start = dots > 0 ? folder : fs::path();
  for (std::size_t up = 1; up < dots; ++up) start /= "..";
  std::vector<fs::path> found;
  for (std::string name; words >> name;) {
    if (name == "as" && words >> name) continue;
    std::istringstream parts((package + '.').append(name));
    fs::path path = start;
    for (std::string part; std::getline(parts, part, '.');) {
      if (part.empty()) continue;
      path /= part;
      found.insert(found.end(), {path / "__init__.py", path.string() + ".py"});
    }
  }
  return found;
}

}  // namespace

fs::path place_of_source(const fs::path& file, const fs::path& path) {
  const fs::path near = file.parent_path() / path;
  std::error_code ignored;
  const bool is_compiled = file.extension() != ".py" && file.extension() != ".json";
  return !is_compiled || fs::exists(near, ignored) ? near : file.parent_path() / "../.." / path;
}

std::vector<SourceFile> local_sources(const fs::path& file, const std::string& content) {
  std::vector<SourceFile> sources{{file.filename(), content}};
  std::set<fs::path> seen{file.filename()};
  const bool is_python = file.extension() == ".py";
  for (std::size_t next = 0; next < sources.size(); ++next) {
    const fs::path folder = fs::path(sources[next].path).parent_path();
    std::istringstream lines(is_python ? python_statements(sources[next].content) : sources[next].content);
    for (std::string line; std::getline(lines, line) && sources.size() < kMostSources;) {
      for (const fs::path& name : is_python ? modules_in(line, folder) : headers_in(line, folder)) {
        const fs::path path = name.lexically_normal();
        if (!seen.insert(path).second) continue;
        try {
          sources.push_back({path, read_text_file(place_of_source(file, path), kLargestSourceMib)});
        } catch (const InvalidArgument&) {
          continue;  // it is installed elsewhere, or the compiler will say what is wrong with it
        }
      }
    }
  }
  return sources;
}

}  // namespace nearlight::harness
