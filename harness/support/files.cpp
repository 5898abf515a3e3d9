#include "support/files.hpp"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "nearlight/error.hpp"

namespace nearlight::harness {

namespace fs = std::filesystem;

std::string read_file(const fs::path& file, std::size_t most_mib) {
  const auto refuse = [&](const std::string& cause) { return InvalidArgument(file.string() + ": " + cause); };
  std::error_code error;
  const std::uintmax_t bytes = fs::file_size(file, error);
  if (error) throw refuse(error == std::errc::not_supported ? "is not a regular file" : error.message());
  if (bytes > most_mib << 20U) throw refuse("such a file holds at most " + std::to_string(most_mib) + " MiB");
  std::string content(bytes, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(content.data(), static_cast<std::streamsize>(bytes))) throw refuse("cannot be read");
  return content;
}

std::string without_byte_order_mark(std::string text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  if (text.starts_with(kMark)) text.erase(0, kMark.size());
  return text;
}

std::string read_text_file(const fs::path& file, std::size_t most_mib) {
  std::string text = read_file(file, most_mib);
  if (text.find('\0') != std::string::npos)
    throw InvalidArgument(file.string() + ": is not UTF-8 text; save it as UTF-8");
  return without_byte_order_mark(std::move(text));
}

void write_file(const fs::path& file, std::string_view content) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::ofstream stream(file, std::ios::binary);
  if (!stream.write(content.data(), static_cast<std::streamsize>(content.size())).flush())
    throw Error("cannot write '" + file.string() + "': " + std::strerror(errno));
}

fs::path installation() { return fs::canonical("/proc/self/exe").parent_path().parent_path(); }

ScratchFolder::ScratchFolder(const fs::path& parent) {
  std::string name = fs::absolute(parent / "nearlight-XXXXXX");
  if (mkdtemp(name.data()) == nullptr)
    throw Error("cannot make a folder in '" + parent.string() + "': " + std::strerror(errno));
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace nearlight::harness
