#include "convnext/model_equations.hpp"

NEARLIGHT_EXPORT(nearlight::tasks::convnext::train<nearlight::kit::Bfloat16>)
