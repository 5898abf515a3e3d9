add_library(nearlight SHARED)
add_library(nearlight::nearlight ALIAS nearlight)
target_include_directories(nearlight PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")

# nearlight_part(NAME SOURCES... [WITH_CUDA SOURCES...] [LIBRARIES ...]) makes nearlight_NAME, a part of the library.
function(nearlight_part name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "WITH_CUDA;LIBRARIES")
  set(target nearlight_${name})
  add_library(${target} OBJECT)
  if(NEARLIGHT_HAS_CUDA AND arg_WITH_CUDA)
    list(APPEND arg_UNPARSED_ARGUMENTS ${arg_WITH_CUDA})
    list(APPEND arg_LIBRARIES nearlight_cudart)
  endif()
  nearlight_add_unit(${target} ${name} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${target} PRIVATE nearlight_fmt OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS} ${arg_LIBRARIES})
  target_link_libraries(nearlight PRIVATE ${target})
  # No kernel here uses an instruction newer than sm_90's, and one PTX for both saves a quarter of their build.
  # So __CUDA_ARCH__ is 900 for sm_100 too.
  if(name MATCHES "hopper")
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 90a-real)
  elseif(NOT NEARLIGHT_CUDA_ARCHITECTURES AND "100-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES 80-real)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90,code=[compute_90,sm_90,sm_100]>")
  endif()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
nearlight_part(core ${sources})
target_compile_definitions(nearlight_core PRIVATE "NEARLIGHT_VERSION=\"${PROJECT_VERSION}\"")

set(sources runtime/devices.cpp runtime/memory.cpp runtime/pool.cpp runtime/scratch.cpp)
if(NOT NEARLIGHT_HAS_CUDA)
  list(APPEND sources runtime/gpu_absent.cpp)
endif()
nearlight_part(runtime ${sources} WITH_CUDA runtime/gpu_cuda.cpp runtime/staging.cpp)

if(NEARLIGHT_MAIN_JOB_ONLY)
  add_subdirectory(ops/convnext)
  add_subdirectory(ops/cpu)
else()
  nearlight_add_folders(ops)
  file(GLOB sources CONFIGURE_DEPENDS c_api/*.cpp)
  nearlight_part(c_api ${sources} LIBRARIES nearlight_dlpack)
endif()

# The static CUDA runtime stays private, beside whichever one the caller has loaded.
target_link_options(nearlight PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_features(nearlight INTERFACE cxx_std_20)
include(Package)

# The library without its operations, which is all that the judge needs. An exported task has it under the name
# libnearlight.so, and a MODULE has no soname to contradict that.
add_library(nearlight_without_operations MODULE)
target_link_libraries(nearlight_without_operations PRIVATE nearlight_core nearlight_runtime nearlight_cpu)
target_link_options(nearlight_without_operations PRIVATE "LINKER:--exclude-libs,ALL")
set_target_properties(nearlight_without_operations PROPERTIES LINKER_LANGUAGE CXX)
install(TARGETS nearlight_without_operations LIBRARY DESTINATION lib)
