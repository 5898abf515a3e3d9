target_sources(nearlight_ops PRIVATE plan.cpp)

if(NEARLIGHT_HAS_HOPPER)
  nearlight_layer(hopper backward.cpp channel_gradients.cu mlp_gradient.cu)
  set_target_properties(nearlight_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(nearlight_hopper PRIVATE nearlight_cudart)
  set_source_files_properties(../variants.cpp TARGET_DIRECTORY nearlight_ops
    PROPERTIES COMPILE_DEFINITIONS NEARLIGHT_HAS_HOPPER)
endif()
