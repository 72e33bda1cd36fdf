# Writes OUTPUT, a source file that holds the bytes of PROGRAM.
file(READ ${PROGRAM} digits HEX)
file(SIZE ${PROGRAM} size)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${digits})
file(WRITE ${OUTPUT} "#include \"targets/gpu/codegen/compile_command.h\"\n\n"
  "const std::string_view ingot::gpu::rtc_child(\"${bytes}\", ${size});\n")
