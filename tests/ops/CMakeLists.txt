nearlight_test(convnext
  block_case.cpp
  block_reference.cpp
  device_tensor.cpp
  convnext_arguments_test.cpp
  convnext_backward_test.cpp
  convnext_forward_test.cpp
  convnext_hopper_plan_test.cpp
  convnext_plan_test.cpp
  convnext_reference_test.cpp)
if(NEARLIGHT_HAS_CUDA)
  target_sources(test_convnext PRIVATE convnext_tiles_test.cpp)
endif()
if(NEARLIGHT_HAS_HOPPER)
  target_sources(test_convnext PRIVATE convnext_hopper_test.cpp)
endif()

nearlight_test(small_layout small_layout_test.cpp)
