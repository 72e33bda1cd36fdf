ingot_use_header(${target} protozero protozero/pbf_reader.hpp)
ingot_use_header(${target} nlohmann_json nlohmann/json.hpp)
