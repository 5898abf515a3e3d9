# Every <family>/<task>/task.toml is a task, and needs no build rules of its own. Each of its four roles is
# ROLE.cpp. One that exports through kit/executor.hpp is compiled for each device, as ROLE.cpu.so and
# ROLE.cuda.so; any other serves both, as ROLE.so.
add_custom_target(nearlight_tasks ALL)

add_library(nearlight_task_kit STATIC kit/entry.cpp)
target_include_directories(nearlight_task_kit PUBLIC .)
target_link_libraries(nearlight_task_kit PUBLIC nearlight_harness_headers)

function(nearlight_task_module task name source)
  string(MAKE_C_IDENTIFIER "task_${task}_${name}" target)
  add_library(${target} MODULE "${source}")
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${NEARLIGHT_TASKS_FOLDER}/${task}"
    INSTALL_RPATH "$ORIGIN/../../../.."
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(${target} PRIVATE nearlight_task_kit ${ARGN})
  target_link_options(${target} PRIVATE "LINKER:--exclude-libs,ALL")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda>")
  if(source MATCHES "[.]cu$" AND NOT NEARLIGHT_CUDA_ARCHITECTURES)
    # Simple kernels gain nothing from newer instructions, and assembling one PTX for every GPU halves their build.
    string(REGEX MATCHALL "[0-9]+" gpus "${CMAKE_CUDA_ARCHITECTURES}")
    list(GET gpus 0 oldest)
    list(JOIN gpus ",sm_" gpus)
    set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(${target} PRIVATE -arch=compute_${oldest} -code=compute_${oldest},sm_${gpus})
  endif()
  add_dependencies(nearlight_tasks ${target})
  install(TARGETS ${target} LIBRARY DESTINATION "${NEARLIGHT_TASKS_FOLDER}/${task}")
endfunction()

file(GLOB contracts RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS */*/task.toml)
foreach(contract IN LISTS contracts)
  get_filename_component(task "${contract}" DIRECTORY)
  foreach(file IN ITEMS task.toml instruction.md)
    configure_file(${task}/${file} "${PROJECT_BINARY_DIR}/${NEARLIGHT_TASKS_FOLDER}/${task}/${file}" COPYONLY)
    install(FILES ${task}/${file} DESTINATION "${NEARLIGHT_TASKS_FOLDER}/${task}")
  endforeach()

  foreach(role IN ITEMS inputs reference baseline solution)
    file(STRINGS ${task}/${role}.cpp uses_executor REGEX "^NEARLIGHT_EXPORT")
    if(NOT uses_executor)
      nearlight_task_module(${task} ${role} ${task}/${role}.cpp)
      continue()
    endif()
    nearlight_task_module(${task} ${role}.cpu ${task}/${role}.cpp nearlight_blas OpenMP::OpenMP_CXX)
    if(NEARLIGHT_HAS_CUDA)
      set(for_nvcc "${CMAKE_CURRENT_BINARY_DIR}/${task}/${role}.cu")
      file(CONFIGURE OUTPUT "${for_nvcc}" CONTENT "#include \"${task}/${role}.cpp\"  // NOLINT\n")
      nearlight_task_module(${task} ${role}.cuda "${for_nvcc}" nearlight_cudart)
    endif()
  endforeach()
endforeach()
