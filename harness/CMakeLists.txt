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

# What the judge and its child process both run.
add_library(nearlight_runner STATIC
  check/gate.cpp child/shared_memory.cpp child/wire.cpp eval/arguments.cpp eval/runner.cpp task/program.cpp)
target_link_libraries(nearlight_runner PUBLIC nearlight_timers nearlight_json PRIVATE fmt::fmt-header-only OpenMP::OpenMP_CXX)

add_library(nearlight_harness STATIC
  child/remote.cpp
  eval/evaluator.cpp eval/examiner.cpp eval/score.cpp eval/selection.cpp eval/session.cpp
  profile/doctor.cpp profile/profilers.cpp profile/report.cpp
  report/json.cpp report/output_file.cpp report/table.cpp
  sol/json_field.cpp sol/problem.cpp sol/trace_file.cpp
  solution/build.cpp solution/local_sources.cpp solution/solution.cpp solution/task_code.cpp solution/toolchain.cpp
  support/files.cpp support/process.cpp
  task/catalog.cpp task/expression.cpp task/task.cpp task/toml_field.cpp)
# These run once a case at most, and optimising their libraries' templates would double the build's time.
get_target_property(cold nearlight_harness SOURCES)
set_source_files_properties(${cold} child/shared_memory.cpp child/wire.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_sources(nearlight_harness PRIVATE solution/default_inputs.cpp timing/ceilings.cpp)
target_include_directories(nearlight_harness PRIVATE "${PROJECT_SOURCE_DIR}/tasks")
target_link_libraries(nearlight_harness PUBLIC nearlight_runner
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus nearlight_blas nearlight_sha256
    OpenMP::OpenMP_CXX)
target_compile_definitions(nearlight_harness
  PUBLIC "NEARLIGHT_HARNESS_VERSION=\"${PROJECT_VERSION}\""
  PRIVATE "NEARLIGHT_TASKS_FOLDER=\"${NEARLIGHT_TASKS_FOLDER}\""
    "NEARLIGHT_OPENBLAS_LIBRARY=\"${NEARLIGHT_OPENBLAS_LIBRARY}\""
    "NEARLIGHT_OPENBLAS_INCLUDE_DIR=\"${NEARLIGHT_OPENBLAS_INCLUDE_DIR}\"")

set(has_cupti 0)
if(NEARLIGHT_HAS_CUDA)
  get_filename_component(toolkit "${CUDAToolkit_BIN_DIR}" DIRECTORY)
  target_compile_definitions(nearlight_harness_headers INTERFACE "NEARLIGHT_TOOLKIT_ROOT=\"${toolkit}\"")
  target_sources(nearlight_runner PRIVATE check/tally_cuda.cu)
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
