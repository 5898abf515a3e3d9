nearlight_part(channel_norm cpu.cpp dispatch.cpp fold.cpp WITH_CUDA cuda/fold.cu cuda/passes.cu)
