# The standalone binary, and the library for find_package(whynan).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/whynan)
write_basic_package_version_file(whynan-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS whynan_cli)
install(TARGETS whynan EXPORT whynan-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/whynan TYPE INCLUDE)
install(EXPORT whynan-targets NAMESPACE whynan:: DESTINATION ${package_dir})
install(FILES cmake/whynan-config.cmake cmake/dependencies.cmake
              ${PROJECT_BINARY_DIR}/whynan-config-version.cmake
        DESTINATION ${package_dir})
