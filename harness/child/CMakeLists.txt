# The child process: a library, and the two programs that load it.
add_library(nearlight_child SHARED callee.cpp child.cpp)
target_link_libraries(nearlight_child PRIVATE nearlight_runner)
target_link_options(nearlight_child PRIVATE "LINKER:--exclude-libs,ALL")
set_source_files_properties(callee.cpp PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS nearlight_child LIBRARY DESTINATION lib)

add_executable(nearlight_child_program main.cpp)
target_include_directories(nearlight_child_program PRIVATE ..)
target_link_libraries(nearlight_child_program PRIVATE nearlight_child)
set_target_properties(nearlight_child_program PROPERTIES
  OUTPUT_NAME nearlight-child RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/nearlight" INSTALL_RPATH "$ORIGIN/..")
install(TARGETS nearlight_child_program RUNTIME DESTINATION lib/nearlight)
add_dependencies(nearlight_harness nearlight_child_program)

function(nearlight_ship_all folder)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  foreach(file IN LISTS files)
    nearlight_ship("${file}" "lib/nearlight/${folder}")
  endforeach()
endfunction()

nearlight_ship_all(python/nearlight_child "${PROJECT_SOURCE_DIR}/python/nearlight_child/*.py")

# What a user's solution or task may include.
nearlight_ship_all(include/nearlight "${PROJECT_SOURCE_DIR}/include/nearlight/*.h*" ../include/nearlight/task.h)
nearlight_ship_all(include/dlpack "${NEARLIGHT_nearlight_dlpack_INCLUDE_DIR}/dlpack/dlpack.h")
