# The SIMD routines are one text, compiled once for each instruction set. Those files must emit no inline function
# that others use too, since the linker could pick a copy that the processor cannot run.
set(simd ${CMAKE_CURRENT_LIST_DIR}/simd)
set(simd_options -ffp-contract=fast -fno-math-errno -fno-trapping-math)
set_source_files_properties(${simd}/baseline.cpp ${simd}/avx2.cpp ${simd}/avx512.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "${simd_options}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE ${simd}/avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  set_property(SOURCE ${simd}/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()

# oneDNN is loaded at run time, so only its headers are needed.
find_path(INGOT_ONEDNN_INCLUDE oneapi/dnnl/dnnl.h REQUIRED)
target_include_directories(${target} SYSTEM PRIVATE ${INGOT_ONEDNN_INCLUDE})
