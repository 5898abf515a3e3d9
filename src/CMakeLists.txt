# One object library a layer, all linked into libnearlight.so.
function(nearlight_layer name)
  add_library(nearlight_${name} OBJECT ${ARGN})
  target_include_directories(nearlight_${name} PUBLIC "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(nearlight_${name} PRIVATE fmt::fmt-header-only)
endfunction()

nearlight_layer(core core/argument_checker.cpp core/device.cpp core/dtype.cpp core/overlap.cpp core/tensor.cpp core/version.cpp)
set_source_files_properties(core/version.cpp PROPERTIES COMPILE_DEFINITIONS "NEARLIGHT_VERSION=\"${PROJECT_VERSION}\"")

nearlight_layer(runtime runtime/devices.cpp runtime/memory.cpp runtime/pool.cpp)
if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_runtime PRIVATE runtime/gpu_cuda.cpp runtime/staging.cpp)
  target_link_libraries(nearlight_runtime PRIVATE nearlight_cudart OpenMP::OpenMP_CXX)
else()
  target_sources(nearlight_runtime PRIVATE runtime/gpu_absent.cpp)
endif()

nearlight_layer(ops)
nearlight_add_folders(ops)
# No kernel here uses an instruction newer than sm_90's, and one PTX for both saves a quarter of their build.
# So __CUDA_ARCH__ is 900 for sm_100 too.
if(NOT NEARLIGHT_CUDA_ARCHITECTURES AND "100-real" IN_LIST CMAKE_CUDA_ARCHITECTURES)
  set_target_properties(nearlight_ops PROPERTIES CUDA_ARCHITECTURES 80-real)
  target_compile_options(nearlight_ops PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90,code=[compute_90,sm_90,sm_100]>")
endif()

file(GLOB c_api_sources CONFIGURE_DEPENDS c_api/*.cpp)
nearlight_layer(c_api ${c_api_sources})
target_link_libraries(nearlight_c_api PRIVATE nearlight_dlpack OpenMP::OpenMP_CXX)

add_library(nearlight SHARED)
add_library(nearlight::nearlight ALIAS nearlight)
target_include_directories(nearlight PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(nearlight PRIVATE nearlight_core nearlight_runtime nearlight_ops nearlight_c_api)
if(NEARLIGHT_HAS_HOPPER)
  target_link_libraries(nearlight PRIVATE nearlight_hopper)
endif()
# The static CUDA runtime stays private, beside whichever one the caller has loaded.
target_link_options(nearlight PRIVATE "LINKER:--exclude-libs,ALL")
target_compile_features(nearlight INTERFACE cxx_std_20)
include(Package)
