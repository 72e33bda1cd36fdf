# Every weight that is quantized on loading passes through this file.
set_source_files_properties(llm/checkpoint/rounding.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-trapping-math")
