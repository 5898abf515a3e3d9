target_sources(nearlight_ops PRIVATE dispatch.cpp plan.cpp sol.cpp validate.cpp variants.cpp)
add_subdirectory(cpu)

if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_ops PRIVATE
    cuda/backward.cpp
    cuda/depthwise_gradient.cu
    cuda/expand_weight_gradient.cu
    cuda/finish.cu
    cuda/grad_conv.cu
    cuda/grad_expanded.cu
    cuda/grn_gradient.cu
    cuda/norm_gradient.cu
    cuda/prepare.cu
    cuda/project_weight_gradient.cu)
  target_link_libraries(nearlight_ops PRIVATE nearlight_cudart)
endif()
