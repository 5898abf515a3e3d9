// Kernel authors include the public headers from CUDA files, so nvcc must take them all.
#include "nearlight/convnext.hpp"
#include "nearlight/dlpack.hpp"
#include "nearlight/error.hpp"
#include "nearlight/nearlight.h"
#include "nearlight/runtime.hpp"
#include "nearlight/sol.hpp"
#include "nearlight/version.hpp"
