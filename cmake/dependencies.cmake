set(fetched ${PROJECT_BINARY_DIR}/fetched)

# ingot_fetch(NAME): puts the release that fetch.py pins in ${fetched}/NAME, unless it is there.
function(ingot_fetch name)
  if(EXISTS ${fetched}/${name})
    return()
  endif()
  message(STATUS "Fetching ${name}")
  find_program(Python_EXECUTABLE python3)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch.py ${name} ${fetched}/${name}
    RESULT_VARIABLE failure)
  if(failure)
    message(FATAL_ERROR "Ingot needs the headers of ${name}, which were not found and could not be fetched. Install "
      "them where CMAKE_PREFIX_PATH leads, or let a Python with py-rattler reach conda-forge and PyPI. "
      "See Dependencies in docs/internals/development.md.")
  endif()
endfunction()

# ingot_find_header(VARIABLE NAME HEADER [SUFFIX...]): the folder that holds HEADER, on the machine or else fetched.
function(ingot_find_header variable name header)
  find_path(${variable} ${header} PATH_SUFFIXES ${ARGN})
  if(NOT ${variable})
    ingot_fetch(${name})
    find_path(${variable} ${header} PATHS ${fetched}/${name}/include PATH_SUFFIXES ${ARGN} NO_DEFAULT_PATH REQUIRED)
  endif()
endfunction()

# ingot_use_header(TARGET NAME HEADER): lets TARGET include that header of the library NAME.
function(ingot_use_header target name header)
  ingot_find_header(INGOT_${name}_INCLUDE ${name} ${header})
  target_include_directories(${target} SYSTEM PRIVATE ${INGOT_${name}_INCLUDE})
endfunction()
