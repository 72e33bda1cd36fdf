# The program that runs hiprtc is embedded in the library, which then needs no file beside it.
set(child_source ${CMAKE_CURRENT_LIST_DIR}/hiprtc_child.cpp)
list(REMOVE_ITEM sources ${child_source})
set_property(TARGET ${target} PROPERTY SOURCES ${sources})
add_executable(ingot_hiprtc_child ${child_source})
target_include_directories(ingot_hiprtc_child PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(ingot_hiprtc_child PRIVATE -fno-exceptions)
target_link_libraries(ingot_hiprtc_child PRIVATE ${CMAKE_DL_LIBS})
target_link_options(ingot_hiprtc_child PRIVATE -s LINKER:--as-needed)

set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_hiprtc_child.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:ingot_hiprtc_child> -DOUTPUT=${embedded}
    -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ingot_hiprtc_child ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  VERBATIM)
target_sources(${target} PRIVATE ${embedded})
