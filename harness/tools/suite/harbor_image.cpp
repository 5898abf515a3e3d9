#include "tools/suite/harbor_image.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/files.hpp"
#include "base/sha256.hpp"
#include "judge/solution/build.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShippedHeaders = "lib/nearlight/include/";
constexpr std::size_t kLargestShippedMib = 4096;

// A header that is new to the library stays out until it is listed here.
bool declares_operations(std::string_view header) {
  constexpr auto kOfRuntime = std::to_array<std::string_view>(
      {"nearlight/device.hpp", "nearlight/dlpack.hpp", "nearlight/dtype.hpp", "nearlight/error.hpp",
       "nearlight/runtime.hpp", "nearlight/task.h", "nearlight/tensor.hpp", "nearlight/version.hpp"});
  return header == "kit/library.hpp" || header == "kit/linalg.hpp" || header.starts_with("kit/gpu/") ||
         (header.starts_with("nearlight/") && std::ranges::count(kOfRuntime, header) == 0);
}

bool is_source_or_header(const fs::path& file) {
  const std::string ending = ending_of(file);
  return is_compiled(file) || ending == ".h" || ending == ".hpp" || ending == ".cuh";
}

}  // namespace

InstallationParts split_installation() {
  const fs::path root = installation();
  InstallationParts parts{.judge = {{"bin/nearlight", fs::canonical("/proc/self/exe")},
                                    {"lib/libnearlight.so", root / "lib/libnearlight_without_operations.so"}},
                          .operations = {{"lib/libnearlight.so", root / "lib/libnearlight.so"}}};
  for (const char* part : {"child", "kit", "store"}) {
    const std::string name = std::string("lib/libnearlight_") + part + ".so";
    parts.judge.emplace(name, root / name);
  }
  for (fs::recursive_directory_iterator entry(root / "lib/nearlight"), end; entry != end; ++entry) {
    const fs::path last = entry->path().filename();
    if (last == "__pycache__" ||
        (entry.depth() == 0 && (last == "tasks" || last == "templates" || last == "first-call"))) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      const std::string name = entry->path().lexically_relative(root);
      const bool is_withheld =
          name.starts_with(kShippedHeaders) && declares_operations(name.substr(kShippedHeaders.size()));
      (is_withheld ? parts.operations : parts.judge).emplace(name, entry->path());
    }
  }
  return parts;
}

void refuse_use_of_operations(const Files& files, const InstallationParts& parts) {
  for (const auto& [name, file] : files) {
    if (!is_source_or_header(name)) continue;
    std::istringstream lines(read_source(file));
    for (std::string line; std::getline(lines, line);) {
      std::erase_if(line, [](char letter) { return letter == ' ' || letter == '\t'; });
      constexpr std::string_view kDirective = "#include";
      if (!line.starts_with(kDirective) || line.size() <= kDirective.size()) continue;
      const std::string rest = line.substr(kDirective.size() + 1);
      const std::string header = rest.substr(0, rest.find_first_of("\">"));
      if (!parts.operations.contains(std::string(kShippedHeaders) + header)) continue;
      throw InvalidArgument(file.string() + ": includes " + header +
                            ", but the image holds none of Nearlight's operations; only the task's solution "
                            "may use them");
    }
  }
}

std::string checksums_of(const Files& files) {
  std::string lines;
  for (const auto& [name, file] : files)
    lines += sha256_hex(read_file(file, kLargestShippedMib)) + "  " + name.string() + '\n';
  return lines;
}

}  // namespace nearlight::harness
