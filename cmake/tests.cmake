# One binary holds all the C++ tests.
find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cc)
add_executable(whynan_tests ${test_sources})
target_include_directories(whynan_tests PRIVATE tests/cpp)
target_link_libraries(whynan_tests PRIVATE whynan whynan_internal GTest::gmock_main rapidcheck)
# Optimising test bodies takes longer than running them.
target_compile_options(whynan_tests PRIVATE -O0)

# Every build compiles the fuzzer's entry point, so that it stays whole; only clang can link it.
add_library(whynan_fuzz_entry OBJECT tests/fuzz/read_file.cc)
target_link_libraries(whynan_fuzz_entry PUBLIC whynan whynan_internal)
add_dependencies(whynan_tests whynan_fuzz_entry)
if(CMAKE_BUILD_TYPE STREQUAL Sanitize)
  add_executable(whynan_fuzzer)
  target_link_libraries(whynan_fuzzer PRIVATE whynan_fuzz_entry)
  target_link_options(whynan_fuzzer PRIVATE -fsanitize=fuzzer)
endif()

enable_testing()
add_test(NAME cpp COMMAND whynan_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
