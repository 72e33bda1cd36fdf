ingot_use_header(${target} xxhash xxhash.h)
set_source_files_properties(base/format.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
