add_executable(vir_tests allocation_test.cpp kernel_test.cpp memory_test.cpp operations_test.cpp random_test.cpp
               settings_test.cpp x86_test.cpp)
target_link_libraries(vir_tests PRIVATE kiln_core GTest::gtest_main)
gtest_discover_tests(vir_tests)
