target_sources(nearlight_ops PRIVATE dispatch.cpp forward_plan.cpp plan.cpp sol.cpp validate.cpp variants.cpp)
add_subdirectory(cpu)
add_subdirectory(hopper)

if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_ops PRIVATE
    cuda/backward.cpp
    cuda/backward_sweeps.cu
    cuda/depthwise_gradient.cu
    cuda/depthwise_norm.cu
    cuda/expand.cu
    cuda/expand_weight_gradient.cu
    cuda/finish.cu
    cuda/fold_layers.cu
    cuda/forward.cpp
    cuda/forward_sweeps.cu
    cuda/global_response.cu
    cuda/grad_conv.cu
    cuda/grad_expanded.cu
    cuda/grn_gradient.cu
    cuda/layer_scale_gradient.cu
    cuda/norm_gradient.cu
    cuda/prepare.cu
    cuda/project.cu
    cuda/project_weight_gradient.cu
    ../../cuda/library_product.cpp)
  target_compile_definitions(nearlight_ops PRIVATE NEARLIGHT_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
  target_link_libraries(nearlight_ops PRIVATE nearlight_cudart)
endif()
