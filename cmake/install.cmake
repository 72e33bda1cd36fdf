include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ingot)
install(TARGETS ingot ingot_c EXPORT ingot)
install(DIRECTORY include/ingot TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT ingot NAMESPACE ingot:: DESTINATION ${package_folder} FILE ingot-config.cmake)
write_basic_package_version_file(ingot-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ingot-config-version.cmake DESTINATION ${package_folder})
