set(revision "${CMAKE_CURRENT_BINARY_DIR}/revision.cpp")
set(write_revision "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${revision}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/revision.cmake")
execute_process(COMMAND ${write_revision}) # clang-tidy reads the file before any build
add_custom_target(nearlight_revision COMMAND ${write_revision} BYPRODUCTS "${revision}" VERBATIM
  COMMENT "Reading the commit")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS site/style.css)
file(READ site/style.css style)
file(CONFIGURE OUTPUT style.inc CONTENT "R\"css(@style@)css\"\n" @ONLY)

# These run for every record of a store.
set(hot digest.cpp json.cpp json_read.cpp json_write.cpp record.cpp run.cpp store.cpp)
set(cold compare.cpp contract.cpp draft.cpp environment.cpp facts.cpp note.cpp nvml.cpp recorder.cpp scrub.cpp
  statistics.cpp terminal.cpp trace_import.cpp site/charts.cpp site/html.cpp site/leaderboards.cpp
  site/run_pages.cpp site/site.cpp)
set_source_files_properties(${hot} PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS -O0)

add_library(nearlight_record STATIC ${hot} ${cold} "${revision}")
add_dependencies(nearlight_record nearlight_revision)
target_include_directories(nearlight_record PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(nearlight_record PUBLIC nearlight_harness
  PRIVATE nearlight_sha256 fmt::fmt-header-only nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX Threads::Threads)
