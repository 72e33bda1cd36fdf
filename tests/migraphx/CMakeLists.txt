# A project of its own, which tests/python/migraphx_api/test_migraphx_installed.py builds against an installed copy.
cmake_minimum_required(VERSION 3.22)
project(client LANGUAGES C CXX)
find_package(migraphx 2.16 REQUIRED)
find_package(GTest REQUIRED)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

add_executable(api_test api_test.cpp)
set_target_properties(api_test PROPERTIES CXX_STANDARD 14)
target_link_libraries(api_test PRIVATE migraphx::c GTest::gtest_main)

add_executable(from_c from_c.c)
set_target_properties(from_c PROPERTIES C_STANDARD 99)
target_link_libraries(from_c PRIVATE migraphx::c)
