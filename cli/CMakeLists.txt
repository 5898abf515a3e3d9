file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(nearlight_cli ${sources})
set_target_properties(nearlight_cli PROPERTIES OUTPUT_NAME nearlight)
target_link_libraries(nearlight_cli PRIVATE nearlight_harness nearlight_perf_issues nearlight_record nearlight_suite CLI11::CLI11)
target_compile_options(nearlight_cli PRIVATE -O0) # nothing here is timed, and CLI11 is slow to optimise
add_dependencies(nearlight_cli nearlight_tasks)
install(TARGETS nearlight_cli RUNTIME DESTINATION bin)
