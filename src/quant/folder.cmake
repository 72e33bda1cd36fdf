# Every weight and every sampled activation passes through these, so even a quick build optimises them.
set_source_files_properties(quant/encoding.cpp quant/feedback/grid.cpp quant/int4/four_bit_grid.cpp quant/weights.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-trapping-math")
