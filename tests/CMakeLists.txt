find_package(GTest REQUIRED)
include(GoogleTest)
add_custom_target(nearlight_tests) # all that ctest runs

# nearlight_test(NAME SOURCES... [HELPERS ...] [LIBRARIES ...]) makes bin/test_NAME. GoogleTest's macros take long to
# optimise, so only the helpers are, which compute references.
function(nearlight_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HELPERS;LIBRARIES")
  add_executable(test_${name})
  add_dependencies(nearlight_tests test_${name})
  nearlight_add_unit(test_${name} ${name} ${arg_UNPARSED_ARGUMENTS})
  target_compile_options(test_${name} PRIVATE -O0)
  target_include_directories(test_${name} PRIVATE "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(test_${name} PRIVATE nearlight GTest::gtest_main GTest::gmock ${arg_LIBRARIES})
  target_sources(test_${name} PRIVATE ${arg_HELPERS})
  set_source_files_properties(${arg_HELPERS} PROPERTIES COMPILE_OPTIONS $<IF:$<BOOL:${NEARLIGHT_SANITIZE}>,-O2,-O3>)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER "-FullGpu.*")
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST TEST_FILTER "FullGpu.*" PROPERTIES RUN_SERIAL ON)
endfunction()

nearlight_add_folders(.)
