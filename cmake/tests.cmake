# One binary holds all the C++ tests.
find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cc)
add_executable(whynan_tests ${test_sources})
target_include_directories(whynan_tests PRIVATE tests/cpp)
target_link_libraries(whynan_tests PRIVATE whynan whynan_internal GTest::gmock_main rapidcheck)
# Optimising test bodies takes longer than running them.
target_compile_options(whynan_tests PRIVATE -O0)

enable_testing()
add_test(NAME cpp COMMAND whynan_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
