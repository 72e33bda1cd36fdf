# Every weight of a model passes through these files.
set_source_files_properties(weights/transforms.cpp weights/statistics.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
