set(CMAKE_INSTALL_RPATH $ORIGIN)

# pip installs the build's requirements, which bring oneDNN's and NVIDIA's headers, under temporary prefixes.
# They go before those of a CUDA toolkit, which may be of another version.
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE package_folders COMMAND_ERROR_IS_FATAL ANY)
foreach(folder ${package_folders})
  if(folder MATCHES "(.*)/lib/python3[^/]*/(site|dist)-packages$")
    file(GLOB nvidia ${folder}/nvidia/*)
    list(APPEND CMAKE_PREFIX_PATH ${CMAKE_MATCH_1} ${nvidia})
  endif()
endforeach()
