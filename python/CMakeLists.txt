find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  # Distributions put Python's headers in a package of their own.
  ingot_fetch(python)
  set(Python_INCLUDE_DIR ${fetched}/python/include/python3.${Python_VERSION_MINOR})
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(ingot_python NB_DOMAIN ingot NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP ${sources})
set_target_properties(ingot_python PROPERTIES INGOT_FRONT_END ON)
target_compile_options(nanobind-static PRIVATE -O2)
target_link_libraries(ingot_python PRIVATE ingot ingot_flags ingot_migraphx)
target_link_options(ingot_python PRIVATE LINKER:--exclude-libs,ALL)
# See the end of binding/gil.cpp.
target_link_options(ingot_python PRIVATE LINKER:--wrap=__gxx_personality_v0)

# The extension is built beside links to the Python sources, which makes this build folder importable.
set(package ${CMAKE_CURRENT_BINARY_DIR}/ingot)
set_target_properties(ingot_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/cli/ingot ${package}/bin/ingot SYMBOLIC)
file(GLOB_RECURSE scripts RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ingot CONFIGURE_DEPENDS
  ingot/*.py ingot/*.pyi ingot/py.typed)
# Drops the links to sources that have moved.
file(GLOB_RECURSE links ${package}/*.py)
foreach(link ${links})
  if(NOT EXISTS ${link})
    file(REMOVE ${link})
  endif()
endforeach()
foreach(script ${scripts})
  get_filename_component(folder ${package}/${script} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ingot/${script} ${package}/${script} SYMBOLIC)
endforeach()

# PyTorch finds its backends in a distribution's metadata.
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml backends REGEX "^[a-z]+ = \"ingot\\.torch.*:backend\"$")
string(REPLACE "\"" "" backends "[torch_dynamo_backends]\n${backends}\n")
string(REPLACE ";" "\n" backends "${backends}")
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/ingot_ml-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/entry_points.txt "${backends}")
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: ingot-ml\nVersion: ${PROJECT_VERSION}\n")

install(TARGETS ingot_python LIBRARY DESTINATION ingot COMPONENT wheel EXCLUDE_FROM_ALL)
# OpenMP's library keeps its name, so that Ingot, oneDNN and PyTorch share whichever copy loads first, and its threads.
if(OpenMP_gomp_LIBRARY)
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp)
  install(FILES ${openmp} DESTINATION ingot RENAME libgomp.so.1 COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
