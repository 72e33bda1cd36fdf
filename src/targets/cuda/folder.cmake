# Only NVIDIA's headers are needed to build, from the toolkit or from its Python packages. The libraries are loaded
# at run time.
set(header_folders $ENV{CUDA_HOME}/include /usr/local/cuda/include)
foreach(prefix ${CMAKE_PREFIX_PATH})
  file(GLOB packaged ${prefix}/lib/python3*/site-packages/nvidia/*/include)
  list(APPEND header_folders ${packaged})
endforeach()
foreach(header cuda nvrtc cublasLt cudnn nvtx3/nvToolsExt)
  get_filename_component(stem ${header} NAME)
  find_path(INGOT_${stem}_FOLDER ${header}.h HINTS ${header_folders} REQUIRED)
  target_include_directories(${target} SYSTEM PRIVATE ${INGOT_${stem}_FOLDER})
endforeach()
# Every fp8 weight passes through this file.
set_source_files_properties(targets/cuda/hopper/generation/packed_groups.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
