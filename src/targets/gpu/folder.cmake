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

# The program that runs hiprtc or NVRTC is embedded in the library, which then needs no file beside it.
set(child_source ${CMAKE_CURRENT_LIST_DIR}/codegen/rtc_child.cpp)
get_property(library_sources TARGET ${target} PROPERTY SOURCES)
list(REMOVE_ITEM library_sources ${child_source})
set_property(TARGET ${target} PROPERTY SOURCES ${library_sources})
add_executable(ingot_rtc_child ${child_source})
target_compile_options(ingot_rtc_child PRIVATE -fno-exceptions)
target_link_libraries(ingot_rtc_child PRIVATE ${CMAKE_DL_LIBS})
target_link_options(ingot_rtc_child PRIVATE -s LINKER:--as-needed)

set(embedded_child ${CMAKE_CURRENT_BINARY_DIR}/embedded_rtc_child.cpp)
add_custom_command(OUTPUT ${embedded_child}
  COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:ingot_rtc_child> -DOUTPUT=${embedded_child}
    -P ${CMAKE_CURRENT_LIST_DIR}/embed_child.cmake
  DEPENDS ingot_rtc_child ${CMAKE_CURRENT_LIST_DIR}/embed_child.cmake
  VERBATIM)
target_sources(${target} PRIVATE ${embedded_child})
