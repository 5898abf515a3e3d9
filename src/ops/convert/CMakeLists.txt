nearlight_part(convert convert.cpp dither.cpp WITH_CUDA convert.cu dither.cu)
