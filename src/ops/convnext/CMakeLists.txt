file(GLOB portable CONFIGURE_DEPENDS portable/*.cpp portable/*.cu)
nearlight_part(convnext dispatch.cpp forward_plan.cpp plan.cpp sol.cpp validate.cpp variants.cpp hopper/plan.cpp
  wgmma/plan.cpp
  WITH_CUDA ${portable} ../../cuda/float_product.cu ../../cuda/library_product.cpp)
target_compile_definitions(nearlight_convnext PRIVATE NEARLIGHT_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

if(NOT NEARLIGHT_MAIN_JOB_ONLY)
  file(GLOB kernels CONFIGURE_DEPENDS direct/*.cu)
  nearlight_part(convnext_direct direct/inference.cpp WITH_CUDA ${kernels})
endif()

file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp)
nearlight_part(convnext_cpu ${sources} LIBRARIES nearlight_blas)
# These let selects and square roots vectorise. Unlike fast-math they keep NaN, Inf and the order of sums.
target_compile_options(nearlight_convnext_cpu PRIVATE -fno-trapping-math -fno-math-errno -ffp-contract=fast)

if(NEARLIGHT_HAS_HOPPER)
  nearlight_part(hopper WITH_CUDA hopper/backward.cpp hopper/channel_gradients.cu hopper/mlp_gradient.cu
    hopper/short_backward.cu)
  target_compile_definitions(nearlight_convnext PRIVATE NEARLIGHT_HAS_HOPPER)
endif()
if(NEARLIGHT_HAS_HOPPER AND NOT NEARLIGHT_MAIN_JOB_ONLY)
  file(GLOB kernels CONFIGURE_DEPENDS wgmma/*.cu)
  nearlight_part(hopper_16_bits WITH_CUDA wgmma/passes.cpp ${kernels})
  target_compile_definitions(nearlight_convnext PRIVATE NEARLIGHT_HAS_WGMMA)
endif()
