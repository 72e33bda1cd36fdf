# Only NVIDIA's headers are needed to build, from the toolkit or from its Python packages. The libraries are loaded
# at run time.
set(header_folders $ENV{CUDA_HOME}/include /usr/local/cuda/include)
foreach(prefix ${CMAKE_PREFIX_PATH})
  file(GLOB packaged ${prefix}/lib/python3*/site-packages/nvidia/*/include ${prefix}/nvidia/*/include)
  list(APPEND header_folders ${packaged})
endforeach()
foreach(header cuda nvrtc cublasLt cudnn)
  find_path(INGOT_${header}_FOLDER ${header}.h HINTS ${header_folders} REQUIRED)
  target_include_directories(${target} SYSTEM PRIVATE ${INGOT_${header}_FOLDER})
endforeach()
