file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(ops_test ${sources})
target_link_libraries(ops_test PRIVATE $<IF:$<BOOL:${CMAKE_CROSSCOMPILING}>,kiln_core,kiln> GTest::gtest_main opencl::opencl ${CMAKE_DL_LIBS})
target_compile_definitions(ops_test PRIVATE KILN_SKIPPED=77 KILN_TEST_CACHE="${PROJECT_BINARY_DIR}/test-cache")
# Most of the time goes into compiling the same headers and templates, so files are compiled in batches.
set_target_properties(ops_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 4)
target_compile_options(ops_test PRIVATE -O1)

add_test(NAME ops COMMAND ops_test)
add_test(NAME ops_interpreted COMMAND ops_test --gtest_filter=-*Large*)
set_tests_properties(ops_interpreted PROPERTIES ENVIRONMENT "KILN_ISA=interpreter;KILN_TEST_EFFORT=0.1")
