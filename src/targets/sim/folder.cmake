# Static, so that the test programs also run on machines without Boost.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost REQUIRED CONFIG COMPONENTS context)
target_link_libraries(${target} PRIVATE Boost::headers)
get_target_property(context_library Boost::context LOCATION)
target_link_libraries(ingot PUBLIC ${context_library})
set_source_files_properties(targets/sim/host_toolchain.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS "INGOT_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";INGOT_HOST_VERSION=\"${CMAKE_CXX_COMPILER_VERSION}\"")
set_source_files_properties(api/device.cpp api/targets.cpp PROPERTIES COMPILE_DEFINITIONS INGOT_SIMULATOR)
