nearlight_test(core argument_checker_test.cpp dlpack_test.cpp tensor_test.cpp LIBRARIES nearlight_dlpack)
if(NEARLIGHT_HAS_CUDA)
  target_sources(test_core PRIVATE public_headers.cu)
endif()
