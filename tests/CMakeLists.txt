find_package(GTest REQUIRED)
include(GoogleTest)

# nearlight_test(NAME SOURCES... [LIBRARIES ...]) makes bin/test_NAME.
function(nearlight_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LIBRARIES)
  add_executable(test_${name} ${arg_UNPARSED_ARGUMENTS})
  target_include_directories(test_${name} PRIVATE "${PROJECT_SOURCE_DIR}/tests" "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(test_${name} PRIVATE nearlight GTest::gtest_main GTest::gmock ${arg_LIBRARIES})
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

nearlight_add_folders(.)
