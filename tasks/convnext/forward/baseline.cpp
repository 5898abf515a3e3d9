#include "convnext/model_equations.hpp"

NEARLIGHT_EXPORT(nearlight::tasks::convnext::infer<nearlight::kit::Bfloat16>)
