#pragma once

#include <filesystem>
#include <string_view>

namespace nearlight::harness {

/// A file that is written whole or not at all.
class OutputFile {
 public:
  /// Throws InvalidArgument if `path` cannot be written, so that a long run is not made in vain.
  explicit OutputFile(const std::filesystem::path& path);

  /// Throws Error if it fails, and then an older file is as it was.
  void write(std::string_view content) const;

 private:
  std::filesystem::path path_;
  bool is_stream_ = false;  // a pipe or a device, which must not be replaced
};

}  // namespace nearlight::harness
