set(revision "${CMAKE_CURRENT_BINARY_DIR}/revision.cpp")
set(write_revision "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DOUTPUT=${revision}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/revision.cmake")
execute_process(COMMAND ${write_revision}) # clang-tidy reads the file before any build
add_custom_target(nearlight_revision COMMAND ${write_revision} BYPRODUCTS "${revision}" VERBATIM
  COMMENT "Reading the commit")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS site/style.css)
file(READ site/style.css style)
file(CONFIGURE OUTPUT style.inc CONTENT "R\"css(@style@)css\"\n" @ONLY)

# For what runs on every record of a store. Of a template's copies the linker keeps the first, so these objects
# go before those compiled at -O0, whose std::string would more than double the time.
function(nearlight_hot_library target)
  add_library(${target} STATIC ${ARGN})
  target_compile_options(${target} PRIVATE $<IF:$<BOOL:${NEARLIGHT_SANITIZE}>,-O0,-O2>)
  target_link_options(${target} INTERFACE "LINKER:--whole-archive,$<TARGET_FILE:${target}>,--no-whole-archive")
  target_link_libraries(${target} PUBLIC nearlight_harness_headers)
endfunction()

nearlight_hot_library(nearlight_json json.cpp json_read.cpp json_write.cpp)
target_link_libraries(nearlight_json PRIVATE nlohmann_json::nlohmann_json)

nearlight_hot_library(nearlight_record_reader digest.cpp record.cpp run.cpp store.cpp)
target_link_libraries(nearlight_record_reader PUBLIC nearlight_json PRIVATE nearlight_sha256 OpenMP::OpenMP_CXX)

add_library(nearlight_record STATIC "${revision}"
  compare.cpp contract.cpp draft.cpp environment.cpp facts.cpp note.cpp nvml.cpp recorder.cpp scrub.cpp
  statistics.cpp terminal.cpp trace_import.cpp
  site/charts.cpp site/html.cpp site/leaderboards.cpp site/run_pages.cpp site/site.cpp)
target_compile_options(nearlight_record PRIVATE -O0)
add_dependencies(nearlight_record nearlight_revision)
target_include_directories(nearlight_record PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(nearlight_record PUBLIC nearlight_harness nearlight_record_reader
  PRIVATE fmt::fmt-header-only OpenMP::OpenMP_CXX Threads::Threads)
