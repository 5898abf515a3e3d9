#include "report/output_file.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <string>

#include "nearlight/error.hpp"

namespace nearlight::harness {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

std::string cannot_write(const fs::path& path, const std::string& cause) {
  return "cannot write '" + path.string() + "': " + cause;
}

fs::path temporary_beside(const fs::path& path) {
  return path.parent_path() / (".nearlight-" + std::to_string(std::random_device()()) + ".tmp");
}

std::error_code put(const fs::path& path, const char* mode, std::string_view content) {
  std::FILE* file = std::fopen(path.c_str(), mode);
  if (file == nullptr) return last_error();
  // A pipe has nothing to sync, and says so with EINVAL.
  const bool written = std::fwrite(content.data(), 1, content.size(), file) == content.size() &&
                       std::fflush(file) == 0 && (fsync(fileno(file)) == 0 || errno == EINVAL);
  const std::error_code error = written ? std::error_code() : last_error();
  return std::fclose(file) != 0 && !error ? last_error() : error;
}

}  // namespace

OutputFile::OutputFile(const fs::path& path) : path_(path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (status.type() == fs::file_type::none) throw InvalidArgument(cannot_write(path, error.message()));
  if (!path.has_filename() || fs::is_directory(status))
    throw InvalidArgument(cannot_write(path, "expected the name of a file"));
  if (fs::exists(status)) {
    if (access(path.c_str(), W_OK) != 0) throw InvalidArgument(cannot_write(path, last_error().message()));
    is_stream_ = !fs::is_regular_file(status);
    if (is_stream_) return;
    path_ = fs::canonical(path);  // a link stays a link
  }
  const fs::path probe = temporary_beside(path_);
  if (const std::error_code refusal = put(probe, "wx", ""))
    throw InvalidArgument(cannot_write(path, refusal.message()));
  fs::remove(probe, error);
}

void OutputFile::write(std::string_view content) const {
  if (is_stream_) {
    if (const std::error_code error = put(path_, "w", content))
      throw Error(cannot_write(path_, error.message()));
    return;
  }
  const fs::path temporary = temporary_beside(path_);
  std::error_code error = put(temporary, "wx", content);
  std::error_code ignored;
  if (const fs::file_status older = fs::status(path_, ignored); fs::exists(older)) {
    fs::permissions(temporary, older.permissions(), ignored);
  }
  if (!error) fs::rename(temporary, path_, error);
  if (!error) return;
  fs::remove(temporary, ignored);
  throw Error(cannot_write(path_, error.message()));
}

}  // namespace nearlight::harness
