nearlight_part(convert convert.cpp WITH_CUDA convert.cu)
