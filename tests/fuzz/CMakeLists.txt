# libFuzzer's programs. `./dev fuzz` builds them with clang, from the readers alone.
foreach(reader onnx saved_program npy safetensors)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL ${reader}.cpp)
  ingot_compile(fuzz_${reader} hot)
  target_link_libraries(fuzz_${reader} PRIVATE ingot_base ingot_tensor)
  target_link_options(fuzz_${reader} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_libraries(fuzz_onnx PRIVATE ingot_model ingot_weights)
target_link_libraries(fuzz_safetensors PRIVATE ingot_model ingot_weights)
target_link_libraries(fuzz_saved_program PRIVATE ingot_weights)
target_sources(fuzz_saved_program PRIVATE ${PROJECT_SOURCE_DIR}/src/runtime/saved_program.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/saved_weights.cpp)
target_sources(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli/npy.cpp)
target_include_directories(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli)
