# Gets a missing dependency into the build folder, without root and without changing the machine.
option(NEARLIGHT_DOWNLOAD "Download missing dependencies into the build folder" ON)
set(NEARLIGHT_UNPACKED "${PROJECT_BINARY_DIR}/_deps")

# Unpacks the distribution's package under NEARLIGHT_UNPACKED, if apt has it.
function(nearlight_unpack_package package)
  find_program(NEARLIGHT_APT_GET apt-get)
  if(NOT NEARLIGHT_DOWNLOAD OR NOT NEARLIGHT_APT_GET)
    return()
  endif()
  message(STATUS "Unpacking the distribution's ${package} into ${NEARLIGHT_UNPACKED}")
  set(state "${NEARLIGHT_UNPACKED}/apt")
  set(apt "${NEARLIGHT_APT_GET}" -qq -o "Dir::State::Lists=${state}/lists" -o "Dir::Cache=${state}/cache"
    -o Debug::NoLocking=true -o Acquire::Languages=none)
  file(MAKE_DIRECTORY "${state}/lists/partial" "${state}/cache/archives/partial")
  get_property(updated GLOBAL PROPERTY NEARLIGHT_APT_UPDATED)
  if(NOT updated)
    # One unreachable source fails the update but need not fail the download.
    execute_process(COMMAND ${apt} update OUTPUT_QUIET ERROR_QUIET TIMEOUT 300)
    set_property(GLOBAL PROPERTY NEARLIGHT_APT_UPDATED ON)
  endif()
  execute_process(COMMAND ${apt} download ${package} WORKING_DIRECTORY "${state}" ERROR_VARIABLE complaint)
  file(GLOB archives "${state}/${package}_*.deb")
  if(NOT archives)
    message(STATUS "apt could not download ${package}: ${complaint}")
  endif()
  foreach(archive IN LISTS archives)
    execute_process(COMMAND dpkg-deb --extract "${archive}" "${NEARLIGHT_UNPACKED}")
  endforeach()
endfunction()

# For systems whose packages lack the library, as Ubuntu 22.04's lack toml++.
function(nearlight_clone_release repository tag folder)
  find_package(Git QUIET)
  if(NEARLIGHT_DOWNLOAD AND GIT_FOUND AND NOT EXISTS "${folder}")
    message(STATUS "Cloning ${repository} ${tag} into ${folder}")
    execute_process(COMMAND "${CMAKE_COMMAND}" -E env GIT_TERMINAL_PROMPT=0
      "${GIT_EXECUTABLE}" -c advice.detachedHead=false clone --quiet --depth 1 --branch ${tag}
      "https://github.com/${repository}.git" "${folder}" TIMEOUT 300)
  endif()
endfunction()

function(nearlight_missing what package)
  message(FATAL_ERROR "Nearlight needs ${what}, which is not installed and was not downloaded. Install it "
    "(on Debian or Ubuntu: sudo apt-get install ${package}), or add its prefix to CMAKE_PREFIX_PATH.")
endfunction()
