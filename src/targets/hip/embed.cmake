# Writes OUTPUT, a source file that holds the bytes of PROGRAM.
file(READ ${PROGRAM} digits HEX)
file(SIZE ${PROGRAM} size)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${digits})
file(WRITE ${OUTPUT} "#include \"targets/hip/compilers.h\"\n\n"
  "const std::string_view ingot::hip::hiprtc_child(\"${bytes}\", ${size});\n")
