find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
ingot_find_header(INGOT_fmt_INCLUDE fmt fmt/core.h)

set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# What all of the project's C++ is compiled with. One set of flags lets every target share a precompiled header.
add_library(ingot_flags INTERFACE)
target_compile_options(ingot_flags INTERFACE -fPIC -Wall -Wextra -Wno-sign-compare -Wno-missing-field-initializers)
# A target with the property INGOT_FRONT_END sees the public headers alone.
target_include_directories(ingot_flags INTERFACE ${PROJECT_SOURCE_DIR}/include
  $<$<NOT:$<BOOL:$<TARGET_PROPERTY:INGOT_FRONT_END>>>:${PROJECT_SOURCE_DIR}/src>)
target_include_directories(ingot_flags SYSTEM INTERFACE ${INGOT_fmt_INCLUDE})
target_link_libraries(ingot_flags INTERFACE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

foreach(level hot cold)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch_${level}.cpp CONTENT "")
  add_library(ingot_pch_${level} OBJECT ${PROJECT_BINARY_DIR}/pch_${level}.cpp)
  target_link_libraries(ingot_pch_${level} PRIVATE ingot_flags)
  target_precompile_headers(ingot_pch_${level} PRIVATE
    <algorithm> <array> <atomic> <chrono> <cmath> <cstring> <filesystem> <functional> <map> <memory> <mutex>
    <numeric> <optional> <set> <span> <string> <unordered_map> <unordered_set> <variant> <vector> <fmt/core.h>)
endforeach()
if(INGOT_QUICK_BUILD)
  target_compile_options(ingot_pch_cold PRIVATE -O0)
endif()

# ingot_compile(TARGET hot|cold): gives a target the shared flags. A quick build leaves cold code unoptimised.
function(ingot_compile target level)
  target_link_libraries(${target} PRIVATE ingot_flags)
  target_precompile_headers(${target} REUSE_FROM ingot_pch_${level})
  if(INGOT_QUICK_BUILD AND level STREQUAL cold)
    target_compile_options(${target} PRIVATE -O0)
  endif()
endfunction()

# ingot_folder(NAME hot|cold): builds every source below the current folder's NAME into the library.
function(ingot_folder name level)
  string(REPLACE "/" "_" target ingot_${name})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(sources)
    add_library(${target} OBJECT ${sources})
    ingot_compile(${target} ${level})
    target_sources(ingot PRIVATE $<TARGET_OBJECTS:${target}>)
    include(${CMAKE_CURRENT_SOURCE_DIR}/${name}/folder.cmake OPTIONAL)
  endif()
endfunction()
