find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(ingot_cli ${sources})
ingot_compile(ingot_cli cold)
target_link_libraries(ingot_cli PRIVATE ingot CLI11::CLI11)
set_target_properties(ingot_cli PROPERTIES OUTPUT_NAME ingot)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

if(SKBUILD)
  install(TARGETS ingot_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
else()
  install(TARGETS ingot_cli)
endif()
