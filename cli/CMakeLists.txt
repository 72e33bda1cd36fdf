find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
# Static, so that a wheel needs only what every system has.
find_library(INGOT_MINIZIP libminizip.a REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(ingot_cli ${sources})
ingot_compile(ingot_cli cold)
target_link_libraries(ingot_cli PRIVATE ingot CLI11::CLI11 nlohmann_json::nlohmann_json ${INGOT_MINIZIP} ZLIB::ZLIB)
set_target_properties(ingot_cli PROPERTIES OUTPUT_NAME ingot)
set_source_files_properties(main.cpp json.cpp PROPERTIES
  COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

if(SKBUILD)
  set_target_properties(ingot_cli PROPERTIES INSTALL_RPATH $ORIGIN/..)
  install(TARGETS ingot_cli RUNTIME DESTINATION ingot/bin COMPONENT wheel)
else()
  install(TARGETS ingot_cli)
endif()
