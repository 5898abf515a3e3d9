# How a task's kernels are compiled. CUB tunes itself for the GPU that it is compiled for; other kernels here gain
# nothing from newer instructions, and assembling one PTX for every GPU halves their build.
function(nearlight_task_kernels target source)
  set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(${target} PRIVATE CUDA::cudart)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>")
  file(STRINGS "${source}" uses_cub REGEX "^#include <cub/")
  if(NOT uses_cub AND NOT NEARLIGHT_CUDA_ARCHITECTURES)
    string(REGEX MATCHALL "[0-9]+" gpus "${CMAKE_CUDA_ARCHITECTURES}")
    list(GET gpus 0 oldest)
    list(JOIN gpus ",sm_" gpus)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-arch=compute_${oldest};-code=compute_${oldest},sm_${gpus}>")
  endif()
endfunction()

add_library(nearlight_kit SHARED draw.cpp library.cpp)
target_include_directories(nearlight_kit PUBLIC ..)
target_link_libraries(nearlight_kit PUBLIC nearlight_harness_headers PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(nearlight_kit PROPERTIES
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  BUILD_RPATH "$ORIGIN/nearlight" INSTALL_RPATH "$ORIGIN;$ORIGIN/nearlight")
install(TARGETS nearlight_kit LIBRARY DESTINATION lib)
if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_kit PRIVATE fill.cu)
  nearlight_task_kernels(nearlight_kit fill.cu)
  # Random numbers need no exact logarithm, and are drawn anew for every timed call.
  set_source_files_properties(fill.cu PROPERTIES COMPILE_OPTIONS --use_fast_math)
  # All modules share one copy of the CUDA runtime, where a static one would add a megabyte to each.
  file(REAL_PATH "${CUDA_cudart_LIBRARY}" runtime)
  set(shipped "${PROJECT_BINARY_DIR}/lib/nearlight/libcudart.so.${CUDAToolkit_VERSION_MAJOR}")
  configure_file("${runtime}" "${shipped}" COPYONLY)
  install(FILES "${shipped}" DESTINATION lib/nearlight)
endif()

add_library(nearlight_task_kit STATIC entry.cpp)
target_link_libraries(nearlight_task_kit PUBLIC nearlight_kit)

# What a user's task may include.
foreach(header IN ITEMS bfloat16.hpp call.hpp draw.hpp launch.cuh library.hpp linalg.hpp loops.hpp primitives.hpp
                        random.hpp scan.hpp status.hpp)
  nearlight_ship(${header} lib/nearlight/include/kit)
endforeach()
file(GLOB skeletons CONFIGURE_DEPENDS gpu/*.cuh)
foreach(header IN LISTS skeletons)
  nearlight_ship("${header}" lib/nearlight/include/kit/gpu)
endforeach()
nearlight_ship("${PROJECT_SOURCE_DIR}/src/core/host_device.hpp" lib/nearlight/include/core)
