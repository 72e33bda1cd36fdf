# What the C API, the driver and the Python package share. A folder uses only those listed before it.
file(GLOB sources CONFIGURE_DEPENDS data/*.cpp dialect/*.cpp modules/*.cpp program/*.cpp)
add_library(ingot_migraphx STATIC ${sources})
ingot_compile(ingot_migraphx cold)
ingot_use_header(ingot_migraphx nlohmann_json nlohmann/json.hpp)
set_target_properties(ingot_migraphx PROPERTIES INGOT_FRONT_END ON)
target_include_directories(ingot_migraphx PUBLIC .)
target_link_libraries(ingot_migraphx PUBLIC ingot)
if(SKBUILD)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS capi/*.cpp)
add_library(migraphx_c SHARED ${sources})
add_library(migraphx::c ALIAS migraphx_c)
ingot_compile(migraphx_c cold)
target_include_directories(migraphx_c PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(migraphx_c PRIVATE ingot_migraphx)
# Never unloaded, since OpenMP's threads outlive a program.
target_link_options(migraphx_c PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
# MIGraphX's own soname, so that a program that was linked with it finds this one. The empty symbol lets the
# library share the precompiled header.
set_target_properties(migraphx_c PROPERTIES
  INGOT_FRONT_END ON EXPORT_NAME c VERSION 3.0 SOVERSION 3 DEFINE_SYMBOL "")

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/migraphx)
install(TARGETS migraphx_c EXPORT migraphx)
install(DIRECTORY include/migraphx TYPE INCLUDE)
install(EXPORT migraphx NAMESPACE migraphx:: DESTINATION ${package_folder} FILE migraphx-config.cmake)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(migraphx-config-version.cmake VERSION 2.16.0 COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/migraphx-config-version.cmake DESTINATION ${package_folder})
