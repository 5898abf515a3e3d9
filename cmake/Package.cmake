# Installs the library and its headers, with what find_package(nearlight) reads. The installed tree may move.
include(CMakePackageConfigHelpers)
set(package_folder lib/cmake/nearlight)

install(TARGETS nearlight EXPORT nearlightTargets LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/nearlight" DESTINATION include)
install(EXPORT nearlightTargets NAMESPACE nearlight:: DESTINATION "${package_folder}")

configure_file("${CMAKE_CURRENT_LIST_DIR}/nearlightConfig.cmake.in" nearlightConfig.cmake @ONLY)
write_basic_package_version_file(nearlightConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/nearlightConfig.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/nearlightConfigVersion.cmake" DESTINATION "${package_folder}")

cmake_path(IS_PREFIX NEARLIGHT_UNPACKED "${NEARLIGHT_nearlight_dlpack_INCLUDE_DIR}" dlpack_was_downloaded)
if(dlpack_was_downloaded)
  install(FILES "${NEARLIGHT_nearlight_dlpack_INCLUDE_DIR}/dlpack/dlpack.h" DESTINATION "${package_folder}/include/dlpack")
endif()
