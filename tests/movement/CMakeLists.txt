nearlight_test(movement movement_test.cpp)
set_source_files_properties(movement_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
