file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS targets/*.cuh)
if(NOT INGOT_TESTS)
  list(FILTER kernel_headers EXCLUDE REGEX "/targets/sim/kernels/")
endif()
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${kernel_headers}" -DOUTPUT=${embedded} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${kernel_headers} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  VERBATIM)
target_sources(${target} PRIVATE ${embedded})
set_source_files_properties(${embedded} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
