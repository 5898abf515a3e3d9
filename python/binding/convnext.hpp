// What the block's passes share with SOL-ExecBench's entry.
#pragma once

#include "array.hpp"
#include "nearlight/convnext.hpp"

namespace nearlight::binding {

convnext::Precision precision_named(std::string_view operation, nb::handle name);

}  // namespace nearlight::binding
