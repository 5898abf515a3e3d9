#include "convnext/backward/equations.hpp"

NEARLIGHT_EXPORT(nearlight::tasks::convnext::backward<double>)
