#pragma once

#include <ostream>
#include <sstream>
#include <string>

namespace nearlight::cli {

/// Keeps what is written to the stream while it lives.
class CapturedStream {
 public:
  explicit CapturedStream(std::ostream& stream) : stream_(&stream), own_(stream.rdbuf(text_.rdbuf())) {}
  CapturedStream(const CapturedStream&) = delete;
  CapturedStream& operator=(const CapturedStream&) = delete;
  ~CapturedStream() { stream_->rdbuf(own_); }

  [[nodiscard]] std::string text() const { return text_.str(); }

 private:
  std::ostringstream text_;
  std::ostream* stream_;
  std::streambuf* own_;
};

}  // namespace nearlight::cli
