# whynan._core and its type stub.
find_package(Python 3.9 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN whynan
                    ${binding_sources})
target_link_libraries(_core PRIVATE whynan whynan_internal)

set(stub ${PROJECT_BINARY_DIR}/_core.pyi)
nanobind_add_stub(core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH ${PROJECT_BINARY_DIR}
                  DEPENDS _core)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION whynan)
  install(FILES ${stub} DESTINATION whynan)
else()
  # An editable install imports from the source tree. Renaming leaves a loaded module intact.
  set(package ${PROJECT_SOURCE_DIR}/python/whynan)
  set(module ${package}/$<TARGET_FILE_NAME:_core>)
  add_custom_command(
    OUTPUT ${package}/_core.pyi
    COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:_core> ${module}.new
    COMMAND ${CMAKE_COMMAND} -E rename ${module}.new ${module}
    COMMAND ${CMAKE_COMMAND} -E copy ${stub} ${package}/_core.pyi
    DEPENDS _core core_stub ${stub}
    COMMENT "Copying _core into python/whynan")
  add_custom_target(editable ALL DEPENDS ${package}/_core.pyi)
endif()
