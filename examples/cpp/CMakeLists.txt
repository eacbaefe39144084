# Against an installed Kiln: cmake -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(kiln_example LANGUAGES CXX)

find_package(kiln 0.1 REQUIRED)
add_executable(edges edges.cpp)
target_link_libraries(edges PRIVATE kiln::kiln)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE kiln::kiln)
add_executable(run_model run_model.cpp)
target_link_libraries(run_model PRIVATE kiln::kiln)
