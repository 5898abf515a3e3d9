# From 3.25 on, the stock FindCUDAToolkit trips over CUDA 13's missing nvToolsExt.
cmake_minimum_required(VERSION 3.24)
project(nearlight VERSION 0.1.0 LANGUAGES C CXX)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Toolchain)
include(Cuda)
include(Dependencies)

add_subdirectory(src)
add_subdirectory(harness)
add_subdirectory(tasks)
add_subdirectory(cli)
if(NOT NEARLIGHT_MAIN_JOB_ONLY AND NOT SKBUILD)
  add_subdirectory(benchmarks)
endif()

option(NEARLIGHT_PYTHON_MODULE "Build the native module of the Python package" OFF)
if(NEARLIGHT_PYTHON_MODULE AND NOT NEARLIGHT_MAIN_JOB_ONLY)
  add_subdirectory(python/binding)
endif()

option(NEARLIGHT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
if(NEARLIGHT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
