nearlight_part(channel_norm cpu.cpp dispatch.cpp WITH_CUDA cuda/passes.cu)
