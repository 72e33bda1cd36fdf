find_package(GTest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(ingot_test_support STATIC ${support_sources})
ingot_compile(ingot_test_support cold)
target_include_directories(ingot_test_support PUBLIC .)
target_link_libraries(ingot_test_support PUBLIC ingot GTest::gtest)

# Each other folder is one test program: opt is test_opt, and targets/gpu/loops is test_gpu_loops.
file(GLOB_RECURSE test_sources RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS *_test.cpp)
list(TRANSFORM test_sources REPLACE "/[^/]*$" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
foreach(folder ${folders})
  string(REPLACE "targets/" "" suite ${folder})
  string(REPLACE "/" "_" suite ${suite})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${suite} ${sources})
  ingot_compile(test_${suite} cold)
  target_link_libraries(test_${suite} PRIVATE ingot_test_support GTest::gtest_main)
  add_test(NAME ${suite} COMMAND test_${suite})
endforeach()
target_link_libraries(test_api PRIVATE ingot_c_objects)
target_link_libraries(test_llm PRIVATE ingot_c_objects)
if(INGOT_CHECK_THREADS)
  set_source_files_properties(runtime/serving_test.cpp
    PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O1;-g1;-fsanitize=thread")
endif()

# A test builds this against an installed copy. Here it only gets a compile command, for the linter.
add_library(migraphx_client OBJECT EXCLUDE_FROM_ALL ../migraphx/api_test.cpp)
target_link_libraries(migraphx_client PRIVATE migraphx::c GTest::gtest)

# A folder that ROCM_PATH can name, whose HIP runtime, hiprtc and hipBLASLt work over the simulator.
add_library(fake_rocm MODULE ../hip/fake_runtime.cpp ../hip/fake_hiprtc.cpp ../hip/fake_hipblaslt.cpp)
ingot_compile(fake_rocm cold)
target_link_libraries(fake_rocm PRIVATE ingot)
set_target_properties(fake_rocm PROPERTIES OUTPUT_NAME amdhip64 LIBRARY_OUTPUT_DIRECTORY rocm/lib)
target_link_options(fake_rocm PRIVATE LINKER:-soname,libamdhip64.so.7)
add_custom_command(TARGET fake_rocm POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libamdhip64.so rocm/lib/libhiprtc.so
  COMMAND ${CMAKE_COMMAND} -E create_symlink libamdhip64.so rocm/lib/libhipblaslt.so)
