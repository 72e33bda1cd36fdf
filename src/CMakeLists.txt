add_library(ingot STATIC)
add_library(ingot::ingot ALIAS ingot)
target_include_directories(ingot PUBLIC ${public_headers})
target_compile_features(ingot INTERFACE cxx_std_20)
# By name, so that an installed copy asks for no other package, even of a project that has only C.
target_link_libraries(ingot PUBLIC ${OpenMP_CXX_LIB_NAMES} ${CMAKE_DL_LIBS})

# A folder uses only those listed before it. Its own dependencies are in its folder.cmake.
ingot_folder(base hot)
ingot_folder(tensor hot)
ingot_folder(model cold)
ingot_folder(ir cold)
ingot_folder(ref hot)
ingot_folder(lower cold)
ingot_folder(opt cold)
ingot_folder(plan cold)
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

if(INGOT_QUICK_BUILD)
  # These run on every request, or on every new shape.
  set_source_files_properties(targets/gpu/executable.cpp targets/gpu/bound_stage.cpp targets/gpu/gpu_device.cpp
    targets/gpu/bound_launch.cpp targets/gpu/kernel_writer.cpp targets/gpu/stream_pool.cpp ir/dim.cpp plan/packing.cpp
    targets/gpu/block_cache.cpp targets/gpu/stream_order.cpp targets/cuda/cuda_driver.cpp targets/cuda/graph_recording.cpp
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O2)
  # These run once for each plan.
  set_source_files_properties(runtime/inlining.cpp runtime/stacked_turns.cpp runtime/guarded_turns.cpp
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O0)
endif()

if(INGOT_CHECK_THREADS)
  # The compiler runs under one lock, and is left out.
  file(GLOB checked_sources tensor/*.cpp runtime/*.cpp targets/gpu/bound_*.cpp targets/gpu/executable.cpp
    targets/gpu/gpu_device.cpp targets/gpu/block_cache.cpp targets/gpu/staged_transfer.cpp targets/gpu/stream_*.cpp)
  set_source_files_properties(${checked_sources} ir/dim.cpp plan/packing.cpp targets/cuda/cuda_driver.cpp
    targets/cuda/graph_recording.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O1;-g1;-fsanitize=thread")
  target_link_options(ingot PUBLIC -fsanitize=thread -static-libtsan)
endif()
