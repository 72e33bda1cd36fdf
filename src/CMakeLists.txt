add_library(ingot STATIC)
add_library(ingot::ingot ALIAS ingot)
target_include_directories(ingot PUBLIC ${public_headers})
target_compile_features(ingot INTERFACE cxx_std_20)
# By name, so that an installed copy asks for no other package, even of a project that has only C.
target_link_libraries(ingot PUBLIC ${OpenMP_CXX_LIB_NAMES} ${CMAKE_DL_LIBS})

# A folder uses only those listed before it. Its own dependencies are in its folder.cmake.
ingot_folder(base hot)
ingot_folder(tensor hot)
ingot_folder(weights hot)
ingot_folder(model cold)
ingot_folder(ir cold)
ingot_folder(ref hot)
ingot_folder(lower cold)
ingot_folder(opt cold)
ingot_folder(schedule cold)
ingot_folder(compiler cold)
ingot_folder(targets/ref cold)
ingot_folder(targets/cpu hot)
ingot_folder(targets/gpu cold)
ingot_folder(targets/cuda cold)
ingot_folder(targets/hip cold)
if(INGOT_TESTS)
  ingot_folder(targets/sim hot)
endif()
ingot_folder(runtime hot)
ingot_folder(quant cold)
ingot_folder(api cold)
ingot_folder(llm cold)

# The code of other folders that runs on every request, or on every new shape.
file(GLOB request_sources targets/gpu/execution/*.cpp targets/gpu/device/*.cpp)
list(APPEND request_sources api/device.cpp ir/dim.cpp schedule/packing.cpp targets/cuda/cuda_driver.cpp targets/cuda/graph_capture.cpp)

if(INGOT_QUICK_BUILD)
  set_source_files_properties(${request_sources} targets/gpu/codegen/kernel_writer.cpp
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O2)
endif()

if(INGOT_CHECK_THREADS)
  # The compiler runs under one lock, and is left out.
  file(GLOB runtime_sources tensor/*.cpp runtime/*.cpp runtime/batching/*.cpp)
  set_source_files_properties(${runtime_sources} ${request_sources}
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O1;-g1;-fsanitize=thread")
  target_link_options(ingot PUBLIC -fsanitize=thread -static-libtsan)
endif()
