# The tests under sanitizers, and the fuzzers, as `./dev sanitize` runs them. Only the library is instrumented: it is
# preloaded into the test programs and the Python of a plain build, so that those are not compiled again.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang OR NOT KILN_SANITIZE MATCHES "^(address|thread)$")
  message(FATAL_ERROR "KILN_SANITIZE is address or thread, and needs clang")
endif()
set(KILN_PLAIN_BUILD ${PROJECT_SOURCE_DIR}/build CACHE PATH "A build with the tests and the Python module")
find_package(Python REQUIRED COMPONENTS Interpreter)

if(KILN_SANITIZE STREQUAL address)
  # The checks left out need type information that the library hides, and that generated code lacks.
  set(checks -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all
             -fsanitize-address-outline-instrumentation -fsanitize-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unchecked.txt)
  set(runtime_query ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so)
  set(link_options ${checks} -shared-libsan)
else()
  set(checks -fsanitize=thread)
  set(runtime_query g++ -print-file-name=libtsan.so) # clang 14's own crashes when it is preloaded.
endif()
execute_process(COMMAND ${runtime_query} OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
target_link_libraries(kiln PRIVATE ${runtime})

# Optimizing would cost more time than the tests would gain.
function(instrument target)
  target_compile_options(${target} PRIVATE ${checks} -O0 -gline-tables-only -D_GLIBCXX_ASSERTIONS ${ARGN})
  target_link_options(${target} PRIVATE ${link_options} ${ARGN})
endfunction()
add_custom_target(sanitized DEPENDS kiln)
instrument(kiln)
instrument(kiln_core)
instrument(kiln_onnx $<$<STREQUAL:${KILN_SANITIZE},address>:-fsanitize=fuzzer-no-link>)
set(common_headers <algorithm> <cmath> <functional> <map> <mutex> <unordered_map> <fmt/core.h> <kiln/ops.hpp>)
target_precompile_headers(kiln_core PRIVATE ${common_headers})
target_precompile_headers(kiln_onnx PRIVATE ${common_headers} <filesystem>)

# Older sanitizers crash on kernels that randomize addresses widely. Fixed addresses also make the fuzzers repeatable.
function(add_sanitized_test name)
  add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND setarch --addr-no-randomize env LD_PRELOAD=${runtime}:$<TARGET_FILE:kiln>
                   UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive ${ARGN})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "cannot be preloaded")
endfunction()
set(ops_test ${KILN_PLAIN_BUILD}/bin/ops_test)
set(pytest PYTHONPATH=${KILN_PLAIN_BUILD}/python OPENBLAS_NUM_THREADS=1 ${Python_EXECUTABLE} -m pytest -q --capture=sys)

if(KILN_SANITIZE STREQUAL thread)
  # Archer tells the sanitizer how OpenMP's threads wait for each other.
  cmake_path(GET OpenMP_omp_LIBRARY PARENT_PATH openmp_folder)
  find_library(archer archer HINTS ${openmp_folder} REQUIRED)
  set(threads OMP_TOOL_LIBRARIES=${archer} OMP_NUM_THREADS=3 TSAN_OPTIONS=ignore_noninstrumented_modules=1)
  add_sanitized_test(concurrency ${threads} KILN_TEST_EFFORT=0.1 ${ops_test} --gtest_filter=*Concurrent*:*Threads*)
  add_sanitized_test(python_threads ${threads} ${pytest} -k threads tests/python/test_jit.py tests/python/test_onnx_graphs.py)
  return()
endif()

add_sanitized_test(operators KILN_TEST_EFFORT=0.1 ${ops_test} --gtest_filter=-*Large*)
add_sanitized_test(interpreter KILN_ISA=interpreter ${ops_test} --gtest_filter=Levels.*-Levels.Dense*)
add_sanitized_test(opencl ASAN_OPTIONS=detect_leaks=0 KILN_TEST_DEVICE=opencl KILN_TEST_EFFORT=0.02
                   POCL_WORK_GROUP_SPECIALIZATION=0 ${ops_test} --gtest_filter=Fusion.*)
# Python never frees all that it allocates.
add_sanitized_test(onnx ASAN_OPTIONS=detect_leaks=0 ${pytest} tests/python/test_onnx_nodes.py tests/python/test_onnx_files.py)

# Each fuzzer starts from a folder of seeds that seeds.py writes, and always tries the same inputs.
function(add_fuzzer name runs megabytes)
  list(TRANSFORM ARGN REPLACE .+ ${PROJECT_SOURCE_DIR}/frontends/cli/\\0.cpp OUTPUT_VARIABLE parser)
  add_executable(fuzz_${name} fuzz_${name}.cpp ${parser})
  add_dependencies(sanitized fuzz_${name})
  instrument(fuzz_${name} -fsanitize=fuzzer)
  target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR}/frontends)
  target_link_libraries(fuzz_${name} PRIVATE kiln::kiln fmt::fmt)
  cmake_path(GET runtime PARENT_PATH runtime_folder)
  set_target_properties(fuzz_${name} PROPERTIES BUILD_RPATH ${runtime_folder})
  add_sanitized_test(fuzz_${name} KILN_MEMORY_MB=${megabytes} $<TARGET_FILE:fuzz_${name}> -seed=1 -runs=${runs} -max_len=4096
                     -timeout=60 -close_fd_mask=3 -artifact_prefix=${PROJECT_BINARY_DIR}/ ${PROJECT_BINARY_DIR}/seeds/${name})
  set_tests_properties(fuzz_${name} PROPERTIES FIXTURES_REQUIRED seeds)
endfunction()
add_test(NAME seeds COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/seeds.py ${PROJECT_BINARY_DIR}/seeds)
set_tests_properties(seeds PROPERTIES FIXTURES_SETUP seeds)

add_fuzzer(onnx 10000 16)
add_fuzzer(npy 30000 16 npy tensors text)
add_fuzzer(descriptor 30000 16 descriptor text)
add_fuzzer(bench 2000 2 batch bench descriptor problem replay tensors text timing)
