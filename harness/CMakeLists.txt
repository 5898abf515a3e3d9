# Tasks hold machine code, so they live under lib/, in a build tree and in an installation alike.
set(NEARLIGHT_TASKS_FOLDER lib/nearlight/tasks CACHE INTERNAL "")

# What the harness and the tasks' code both include.
add_library(nearlight_harness_headers INTERFACE)
target_include_directories(nearlight_harness_headers INTERFACE . include "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(nearlight_harness_headers INTERFACE nearlight nearlight_dlpack ${CMAKE_DL_LIBS})
install(FILES include/nearlight/task.h DESTINATION include/nearlight)

add_library(nearlight_timers STATIC timing/protocol.cpp timing/timer.cpp timing/trace.cpp)
target_link_libraries(nearlight_timers PUBLIC nearlight_harness_headers PRIVATE OpenMP::OpenMP_CXX)

add_library(nearlight_timing SHARED timing/c_entry.cpp)
target_link_libraries(nearlight_timing PRIVATE nearlight_timers)
target_link_options(nearlight_timing PRIVATE "LINKER:--exclude-libs,ALL")
install(TARGETS nearlight_timing LIBRARY DESTINATION lib)

add_library(nearlight_harness STATIC
  check/gate.cpp
  eval/arguments.cpp eval/evaluator.cpp eval/score.cpp eval/selection.cpp
  report/json.cpp report/output_file.cpp report/table.cpp
  task/catalog.cpp task/expression.cpp task/program.cpp task/task.cpp
  timing/ceilings.cpp)
target_link_libraries(nearlight_harness PUBLIC nearlight_timers
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus nearlight_blas OpenMP::OpenMP_CXX)
target_compile_definitions(nearlight_harness
  PUBLIC "NEARLIGHT_HARNESS_VERSION=\"${PROJECT_VERSION}\""
  PRIVATE "NEARLIGHT_TASKS_FOLDER=\"${NEARLIGHT_TASKS_FOLDER}\"")
# These run once, and optimising their libraries' templates would double the build's time.
set_source_files_properties(report/json.cpp report/table.cpp task/task.cpp PROPERTIES COMPILE_OPTIONS -O0)

set(has_cupti 0)
if(NEARLIGHT_HAS_CUDA)
  get_filename_component(toolkit "${CUDAToolkit_BIN_DIR}" DIRECTORY)
  target_compile_definitions(nearlight_harness_headers INTERFACE "NEARLIGHT_TOOLKIT_ROOT=\"${toolkit}\"")
  target_sources(nearlight_harness PRIVATE check/tally_cuda.cu)
  target_sources(nearlight_timers PRIVATE timing/event_timer.cpp)
  target_link_libraries(nearlight_timers PUBLIC nearlight_cudart)
  find_path(NEARLIGHT_CUPTI_INCLUDE_DIR cupti.h HINTS ${CUDAToolkit_INCLUDE_DIRS} "${toolkit}/extras/CUPTI/include")
  if(NEARLIGHT_CUPTI_INCLUDE_DIR)
    set(has_cupti 1)
    target_sources(nearlight_timers PRIVATE timing/cupti_timer.cpp)
    target_include_directories(nearlight_timers SYSTEM PRIVATE "${NEARLIGHT_CUPTI_INCLUDE_DIR}")
  else()
    message(WARNING "The CUDA toolkit has no cupti.h, so GPU times will come from events, which are coarser.")
  endif()
endif()
target_compile_definitions(nearlight_timers PUBLIC NEARLIGHT_HAS_CUPTI=${has_cupti})

nearlight_add_folders(.)
