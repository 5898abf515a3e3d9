nearlight_part(downsampling cpu_steps.cpp layers.cpp WITH_CUDA gpu_steps.cu)
