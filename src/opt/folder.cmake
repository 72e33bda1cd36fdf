# Every weight of a model passes through this file, so even a quick build optimises it.
set_source_files_properties(opt/weights.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
