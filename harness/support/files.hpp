#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace nearlight::harness {

/// A regular file's bytes. Throws InvalidArgument, naming it, if it cannot be read or holds over `most_mib`
/// MiB.
std::string read_file(const std::filesystem::path& file, std::size_t most_mib);

/// Drops a byte-order mark from the start.
std::string without_byte_order_mark(std::string text);

/// A file without a byte-order mark. What is not 8-bit text, such as UTF-16, is refused.
std::string read_text_file(const std::filesystem::path& file, std::size_t most_mib);

/// Makes its folders too. Throws Error.
void write_file(const std::filesystem::path& file, std::string_view content);

/// The folder that holds the running program's bin/ and lib/, in a build tree and in an installation alike.
std::filesystem::path installation();

/// A new private folder, removed with all that is in it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent = std::filesystem::temp_directory_path());
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace nearlight::harness
