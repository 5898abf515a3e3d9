nearlight_test(runtime runtime_test.cpp)
