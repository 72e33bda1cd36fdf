# Writes OUTPUT, a source file that holds the text of each of HEADERS under its name from "kernels/" on.
set(text "#include \"targets/gpu/codegen/embedded_headers.h\"\n\n")
string(APPEND text "const ingot::gpu::EmbeddedHeader ingot::gpu::embedded_headers[] = {\n")
foreach(header ${HEADERS})
  string(REGEX REPLACE ".*/targets/[^/]+/(kernels/.*)" "\\1" name ${header})
  file(READ ${header} contents)
  string(APPEND text "{\"${name}\", R\"embedded(${contents})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}{nullptr, nullptr}};\n")
