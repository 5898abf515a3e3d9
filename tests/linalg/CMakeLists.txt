nearlight_test(linalg
  arguments_test.cpp
  batches.cpp
  factorization_test.cpp
  matmul_test.cpp
  LIBRARIES nearlight_harness_headers nearlight_blas)
# The tests' own code is cold, and its macros take long to optimise.
set_source_files_properties(arguments_test.cpp factorization_test.cpp matmul_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
