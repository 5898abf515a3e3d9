#pragma once

namespace nearlight {

/// The library's release, as in "0.1.0".
const char* version() noexcept;

}  // namespace nearlight
