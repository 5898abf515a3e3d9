add_library(nearlight_perf_issues STATIC
  algebra.cpp first_call.cpp json.cpp manifest.cpp markdown.cpp memory.cpp protocol.cpp suite.cpp)
target_link_libraries(nearlight_perf_issues PUBLIC nearlight_record
  PRIVATE fmt::fmt-header-only nearlight_blas OpenMP::OpenMP_CXX)
set_source_files_properties(first_call.cpp json.cpp manifest.cpp markdown.cpp suite.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_perf_issues PRIVATE vendor.cpp)
else()
  target_sources(nearlight_perf_issues PRIVATE vendor_absent.cpp)
endif()

# First calls are timed in a process that has done nothing else.
add_executable(nearlight_first_call first_call_main.cpp)
target_link_libraries(nearlight_first_call PRIVATE nearlight)
set_target_properties(nearlight_first_call PROPERTIES OUTPUT_NAME first-call
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/nearlight" INSTALL_RPATH "$ORIGIN/..")
add_dependencies(nearlight_perf_issues nearlight_first_call)
install(TARGETS nearlight_first_call RUNTIME DESTINATION lib/nearlight)
