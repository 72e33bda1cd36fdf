add_library(ingot_c_objects OBJECT handles.cpp ingot_c.cpp llm.cpp requests.cpp)
ingot_compile(ingot_c_objects hot)
set_target_properties(ingot_c_objects PROPERTIES INGOT_FRONT_END ON)
set_source_files_properties(ingot_c.cpp PROPERTIES COMPILE_DEFINITIONS INGOT_VERSION="${PROJECT_VERSION}")

add_library(ingot_c SHARED $<TARGET_OBJECTS:ingot_c_objects>)
add_library(ingot::c ALIAS ingot_c)
target_include_directories(ingot_c INTERFACE ${public_headers})
target_link_libraries(ingot_c PRIVATE ingot)
# Never unloaded, since OpenMP's threads outlive a program.
target_link_options(ingot_c PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_target_properties(ingot_c PROPERTIES EXPORT_NAME c VERSION ${PROJECT_VERSION} SOVERSION 0)
