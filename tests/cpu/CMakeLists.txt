add_executable(cpu_tests a64_test.cpp plans_test.cpp resources_test.cpp)
target_link_libraries(cpu_tests PRIVATE kiln_core GTest::gtest_main)
gtest_discover_tests(cpu_tests)
