ingot_use_header(${target} protozero protozero/pbf_reader.hpp)
