nearlight_test(core argument_checker_test.cpp dlpack_test.cpp tensor_test.cpp LIBRARIES nearlight_dlpack)
