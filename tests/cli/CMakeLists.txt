# A solution that test_bench.py puts into a copy of a task.
add_library(idle_solution MODULE idle_solution.c)
target_link_libraries(idle_solution PRIVATE nearlight_harness_headers)
