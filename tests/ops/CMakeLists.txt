set(with_cuda "")
if(NEARLIGHT_HAS_CUDA)
  list(APPEND with_cuda convnext_sliding_test.cpp convnext_tiles_test.cpp)
endif()
if(NEARLIGHT_HAS_HOPPER)
  list(APPEND with_cuda convnext_hopper_test.cpp convnext_wgmma_test.cpp)
endif()
nearlight_test(convnext
  convnext_arguments_test.cpp
  convnext_backward_test.cpp
  convnext_forms_test.cpp
  convnext_forward_test.cpp
  convnext_hopper_plan_test.cpp
  convnext_panels_test.cpp
  convnext_plan_test.cpp
  convnext_reference_test.cpp
  convnext_wgmma_plan_test.cpp
  small_layout_test.cpp
  ${with_cuda}
  block_case.cpp
  HELPERS block_reference.cpp device_tensor.cpp)
