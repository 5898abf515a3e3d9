#pragma once

#include <gmock/gmock.h>

#include <string>

#include "nearlight/error.hpp"

namespace nearlight::test {

/// Matches a function that throws `Exception` with `text` in its message.
template <class Exception = InvalidArgument>
auto refuses(const std::string& text) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(text));
}

}  // namespace nearlight::test
