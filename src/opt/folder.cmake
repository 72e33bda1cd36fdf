# Every weight of a model passes through these files, so even a quick build optimises them.
set_source_files_properties(opt/weights.cpp opt/range/weight_norms.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
