# Only ONNX Runtime's headers are needed, from 1.24 on, which brought this one. Its wheels lack them.
ingot_find_header(INGOT_ONNXRUNTIME_FOLDER onnxruntime onnxruntime_env_config_keys.h
  onnxruntime onnxruntime/core/session)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ingot_ort MODULE ${sources})
ingot_compile(ingot_ort cold)
set_target_properties(ingot_ort PROPERTIES INGOT_FRONT_END ON)
target_include_directories(ingot_ort SYSTEM PRIVATE ${INGOT_ONNXRUNTIME_FOLDER})
ingot_use_header(ingot_ort xxhash xxhash.h)
target_link_libraries(ingot_ort PRIVATE ingot)
# Never unloaded, since OpenMP's threads outlive a session.
target_link_options(ingot_ort PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_source_files_properties(factory.cpp PROPERTIES COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}")
set_source_files_properties(subgraph.cpp fingerprint.cpp hinted_program.cpp
  PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
if(INGOT_TESTS)
  set_source_files_properties(devices.cpp PROPERTIES COMPILE_DEFINITIONS INGOT_SIMULATOR)
endif()

if(INGOT_PYTHON)
  set_target_properties(ingot_ort PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/ingot)
  install(TARGETS ingot_ort LIBRARY DESTINATION ingot COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(NOT SKBUILD)
  install(TARGETS ingot_ort LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
