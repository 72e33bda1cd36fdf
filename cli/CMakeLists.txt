file(GLOB sources CONFIGURE_DEPENDS *.cpp doctor/*.cpp migraphx/*.cpp sources/*.cpp)
add_executable(ingot_cli ${sources})
ingot_compile(ingot_cli cold)
ingot_use_header(ingot_cli cli11 CLI/CLI.hpp)
ingot_use_header(ingot_cli nlohmann_json nlohmann/json.hpp)
ingot_use_header(ingot_cli zlib zlib.h)
ingot_use_header(ingot_cli minizip minizip/unzip.h)
cmake_path(GET INGOT_minizip_INCLUDE PARENT_PATH prefix)
# Static if it can be, so that a wheel needs only what every system has.
find_library(INGOT_MINIZIP NAMES libminizip.a minizip HINTS ${prefix}/lib/${CMAKE_LIBRARY_ARCHITECTURE} ${prefix}/lib
  NAMES_PER_DIR REQUIRED)
target_link_libraries(ingot_cli PRIVATE ingot ingot_migraphx ${INGOT_MINIZIP} -l:libz.so.1)
set_target_properties(ingot_cli PROPERTIES OUTPUT_NAME ingot INGOT_FRONT_END ON)
set_source_files_properties(main.cpp json.cpp PROPERTIES
  COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

if(SKBUILD)
  set(libraries ingot)
  set(component COMPONENT wheel)
  set_target_properties(ingot_cli PROPERTIES INSTALL_RPATH $ORIGIN/..)
  install(TARGETS ingot_cli RUNTIME DESTINATION ingot/bin ${component})
else()
  set(libraries ${CMAKE_INSTALL_LIBDIR}/ingot)
  set_property(TARGET ingot_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN/../${libraries})
  install(TARGETS ingot_cli)
  # The same program, which goes by the name that it is run under.
  file(CREATE_LINK ingot ${CMAKE_CURRENT_BINARY_DIR}/migraphx-driver SYMBOLIC)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/migraphx-driver TYPE BIN)
endif()
# The minizip that is fetched is a shared library, which must outlast the build folder.
if(prefix STREQUAL ${fetched}/minizip)
  install(FILES ${INGOT_MINIZIP} DESTINATION ${libraries} ${component})
endif()
