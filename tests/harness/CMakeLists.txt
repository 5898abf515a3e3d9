nearlight_test(harness evaluator_test.cpp gate_test.cpp task_file_test.cpp timing_test.cpp LIBRARIES nearlight_harness)
target_compile_options(test_harness PRIVATE -O0)
