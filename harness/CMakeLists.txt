# Tasks hold machine code, so they live under lib/, in a build tree and in an installation alike.
set(NEARLIGHT_TASKS_FOLDER lib/nearlight/tasks CACHE INTERNAL "")

# What the harness and the tasks' code both include.
add_library(nearlight_harness_headers INTERFACE)
target_include_directories(nearlight_harness_headers INTERFACE
  . include "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/tasks")
target_link_libraries(nearlight_harness_headers INTERFACE nearlight nearlight_dlpack ${CMAKE_DL_LIBS})
install(FILES include/nearlight/task.h DESTINATION include/nearlight)

# Compiles the files that match the patterns as one unit, but for those that an earlier library or a program has.
# `level` is TIMED for what is timed or runs for each element, STORE for what runs for each record of a store, and
# ONCE for what runs once a case at most, where optimising the libraries' templates would double the build's time.
function(nearlight_harness_library name kind level)
  set(TIMED "") # the build type's
  set(STORE $<IF:$<BOOL:${NEARLIGHT_SANITIZE}>,-O0,-O2>)
  set(ONCE -O0)
  add_library(nearlight_${name} ${kind})
  target_compile_options(nearlight_${name} PRIVATE ${${level}})
  target_link_libraries(nearlight_${name} PUBLIC nearlight_harness_headers
    PRIVATE nearlight_fmt OpenMP::OpenMP_CXX)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  get_property(taken GLOBAL PROPERTY NEARLIGHT_HARNESS_SOURCES)
  list(REMOVE_ITEM sources ${taken})
  list(FILTER sources EXCLUDE REGEX "(main|cupti_timer|event_timer)[.]cpp$")
  set_property(GLOBAL APPEND PROPERTY NEARLIGHT_HARNESS_SOURCES ${sources})
  nearlight_add_unit(nearlight_${name} ${name} ${sources})
  if(kind STREQUAL "SHARED")
    target_link_options(nearlight_${name} PRIVATE "LINKER:--exclude-libs,ALL")
    install(TARGETS nearlight_${name} LIBRARY DESTINATION lib)
  endif()
endfunction()

# Makes lib/nearlight/`file`, which the command starts.
function(nearlight_helper_program target file source)
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/nearlight" INSTALL_RPATH "$ORIGIN/..")
  install(TARGETS ${target} RUNTIME DESTINATION lib/nearlight)
endfunction()

function(nearlight_ship_all folder)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  foreach(file IN LISTS files)
    nearlight_ship("${file}" "lib/nearlight/${folder}")
  endforeach()
endfunction()

nearlight_harness_library(base STATIC STORE base/files.cpp base/json.cpp base/json_write.cpp
  base/statistics.cpp)
target_link_libraries(nearlight_base PUBLIC nlohmann_json::nlohmann_json)

nearlight_harness_library(timers STATIC TIMED judge/timing/protocol.cpp judge/timing/timer.cpp judge/timing/trace.cpp)
nearlight_harness_library(timing SHARED TIMED judge/timing/c_entry.cpp)
target_link_libraries(nearlight_timing PRIVATE nearlight_timers)

# What the judge and its child process both run.
nearlight_harness_library(runner STATIC TIMED task/arguments.cpp task/check/*.cpp task/default_inputs.cpp
  task/program.cpp judge/child/shared_memory.cpp judge/child/wire.cpp judge/eval/runner.cpp)
target_link_libraries(nearlight_runner PUBLIC nearlight_timers nearlight_base)

# What the judge alone runs for each element.
nearlight_harness_library(loops STATIC TIMED judge/timing/ceilings.cpp tools/suite/values.cpp)
target_link_libraries(nearlight_loops PUBLIC nearlight_runner PRIVATE nearlight_blas)

# The child process: a library, and the two programs that load it.
nearlight_harness_library(child SHARED TIMED judge/child/callee.cpp judge/child/child.cpp)
target_link_libraries(nearlight_child PRIVATE nearlight_runner)
nearlight_helper_program(nearlight_child_program nearlight-child judge/child/main.cpp)
target_link_libraries(nearlight_child_program PRIVATE nearlight_child)
nearlight_ship_all(python/nearlight_child "${PROJECT_SOURCE_DIR}/python/nearlight_child/*.py")
nearlight_helper_program(nearlight_keeper keeper base/keeper_main.cpp)

# What a user's solution or task may include.
nearlight_ship_all(include/nearlight "${PROJECT_SOURCE_DIR}/include/nearlight/*.h*" include/nearlight/task.h)
nearlight_ship_all(include/dlpack "${NEARLIGHT_nearlight_dlpack_INCLUDE_DIR}/dlpack/dlpack.h")

nearlight_harness_library(harness STATIC ONCE base/*.cpp task/*.cpp judge/*/*.cpp)
add_dependencies(nearlight_harness nearlight_keeper nearlight_child_program)
target_link_libraries(nearlight_harness PUBLIC nearlight_runner nearlight_loops
  PRIVATE tomlplusplus::tomlplusplus nearlight_sha256 Threads::Threads)
target_compile_definitions(nearlight_harness
  PUBLIC "NEARLIGHT_HARNESS_VERSION=\"${PROJECT_VERSION}\""
  PRIVATE "NEARLIGHT_TASKS_FOLDER=\"${NEARLIGHT_TASKS_FOLDER}\""
    "NEARLIGHT_MAIN_JOB_ONLY=$<IF:$<BOOL:${NEARLIGHT_MAIN_JOB_ONLY}>,true,false>"
    "NEARLIGHT_OPENBLAS_LIBRARY=\"${NEARLIGHT_OPENBLAS_LIBRARY}\""
    "NEARLIGHT_OPENBLAS_INCLUDE_DIR=\"${NEARLIGHT_OPENBLAS_INCLUDE_DIR}\"")

# A shared library keeps its own optimised copies of the templates that the command has unoptimised.
nearlight_harness_library(store SHARED STORE
  results/record/conditions.cpp results/record/digest.cpp results/record/note.cpp
  results/record/record.cpp results/record/run.cpp results/record/store.cpp)
target_link_libraries(nearlight_store PRIVATE nearlight_base nearlight_sha256)
target_link_options(nearlight_store PRIVATE "LINKER:-Bsymbolic-functions")

set(revision "${CMAKE_CURRENT_BINARY_DIR}/revision.cpp")
set(write_revision "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${revision}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/results/record/revision.cmake")
execute_process(COMMAND ${write_revision}) # clang-tidy reads the file before any build
add_custom_target(nearlight_revision COMMAND ${write_revision} BYPRODUCTS "${revision}" VERBATIM
  COMMENT "Reading the commit")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS results/site/style.css)
file(READ results/site/style.css style)
file(CONFIGURE OUTPUT style.inc CONTENT "R\"css(@style@)css\"\n" @ONLY)

nearlight_harness_library(tools STATIC ONCE results/*.cpp results/*/*.cpp tools/profile/*.cpp tools/suite/*.cpp)
target_sources(nearlight_tools PRIVATE "${revision}")
add_dependencies(nearlight_tools nearlight_revision)
target_include_directories(nearlight_tools PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(nearlight_tools PUBLIC nearlight_harness nearlight_store PRIVATE nearlight_sha256)

file(GLOB_RECURSE templates RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/tools/suite" CONFIGURE_DEPENDS tools/suite/templates/*)
foreach(file IN LISTS templates)
  get_filename_component(folder "${file}" DIRECTORY)
  nearlight_ship("tools/suite/${file}" "lib/nearlight/${folder}")
endforeach()

set(has_cupti 0)
set(cuda_release 13.0)
if(NEARLIGHT_HAS_CUDA)
  set(cuda_release ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
  get_filename_component(toolkit "${CUDAToolkit_BIN_DIR}" DIRECTORY)
  target_compile_definitions(nearlight_harness_headers INTERFACE "NEARLIGHT_TOOLKIT_ROOT=\"${toolkit}\"")
  target_sources(nearlight_runner PRIVATE task/check/tally_cuda.cu)
  target_sources(nearlight_timers PRIVATE judge/timing/event_timer.cpp)
  target_link_libraries(nearlight_timers PUBLIC nearlight_cudart)
  # Only the toolkit's own: the header of another release does not compile with it.
  find_path(NEARLIGHT_CUPTI_INCLUDE_DIR cupti.h PATHS ${CUDAToolkit_INCLUDE_DIRS} "${toolkit}/extras/CUPTI/include"
    NO_DEFAULT_PATH)
  if(NEARLIGHT_CUPTI_INCLUDE_DIR)
    set(has_cupti 1)
    target_sources(nearlight_timers PRIVATE judge/timing/cupti_timer.cpp)
    target_include_directories(nearlight_timers SYSTEM PRIVATE "${NEARLIGHT_CUPTI_INCLUDE_DIR}")
  else()
    message(WARNING "The CUDA toolkit has no cupti.h, so GPU times will come from events, which are coarser.")
  endif()
endif()
target_compile_definitions(nearlight_timers PUBLIC NEARLIGHT_HAS_CUPTI=${has_cupti})
target_compile_definitions(nearlight_tools PRIVATE "NEARLIGHT_CUDA_RELEASE=\"${cuda_release}\"")

if(NOT NEARLIGHT_MAIN_JOB_ONLY)
  add_subdirectory(tools/perf_issues)
endif()
