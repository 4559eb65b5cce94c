include(CMakeFindDependencyMacro)
find_dependency(hwy CONFIG)
find_dependency(fmt CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/whynan-targets.cmake)
