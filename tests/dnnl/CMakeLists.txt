add_executable(dnnl_tests threadpool_test.cpp)
target_link_libraries(dnnl_tests PRIVATE kiln_dnnl GTest::gtest_main)
add_test(NAME dnnl COMMAND dnnl_tests)
