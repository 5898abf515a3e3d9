#include "matmul/draw_blocks.hpp"

NEARLIGHT_EXPORT_LOOPS(nearlight::blocks::draw_blocks)
