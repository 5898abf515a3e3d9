#include "nearlight/version.hpp"

namespace nearlight {

const char* version() noexcept { return NEARLIGHT_VERSION; }

}  // namespace nearlight
