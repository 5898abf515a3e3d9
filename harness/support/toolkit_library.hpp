#pragma once

#include "cuda/toolkit_library.hpp"

namespace nearlight::harness {

using cuda::ToolkitLibrary;  // NOLINT(misc-unused-using-decls)

}  // namespace nearlight::harness
