add_library(nearlight_suite STATIC
  audit.cpp describe.cpp harbor.cpp migrate.cpp scaffold.cpp schema.cpp task_files.cpp toml_tree.cpp
  values.cpp)
target_link_libraries(nearlight_suite PUBLIC nearlight_harness PRIVATE fmt::fmt-header-only tomlplusplus::tomlplusplus)
# These run once, and optimising their templates would double their build.
set_source_files_properties(audit.cpp describe.cpp harbor.cpp migrate.cpp scaffold.cpp schema.cpp task_files.cpp
  toml_tree.cpp PROPERTIES COMPILE_OPTIONS -O0)
set(cuda_release 13.0)
if(NEARLIGHT_HAS_CUDA)
  set(cuda_release ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
endif()
set_source_files_properties(harbor.cpp PROPERTIES COMPILE_DEFINITIONS "NEARLIGHT_CUDA_RELEASE=\"${cuda_release}\"")

file(GLOB_RECURSE templates RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS templates/*)
foreach(file IN LISTS templates)
  get_filename_component(folder "${file}" DIRECTORY)
  nearlight_ship("${file}" "lib/nearlight/${folder}")
endforeach()
