file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(gpu_tests ${sources} ../ops/own_cache.cpp)
target_link_libraries(gpu_tests PRIVATE kiln_core GTest::gmock_main)
target_compile_definitions(gpu_tests PRIVATE KILN_TEST_CACHE="${PROJECT_BINARY_DIR}/test-cache")
target_compile_options(gpu_tests PRIVATE -O1)
set_target_properties(gpu_tests PROPERTIES UNITY_BUILD ON)
gtest_discover_tests(gpu_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS gpu)

# Runs ops_test in shards, each of which reports itself skipped if the device is missing.
function(add_device_tests name shards filter)
  math(EXPR last "${shards} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard} COMMAND ops_test --gtest_filter=${filter})
    set_tests_properties(${name}_${shard} PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu TIMEOUT 7200
                         ENVIRONMENT "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${shard};${ARGN}")
  endforeach()
endfunction()

add_device_tests(ops_cuda 8 * KILN_TEST_DEVICE=cuda)
foreach(loop mma wgmma)
  add_device_tests(hard_cases_${loop} 1 HardCase.* KILN_TEST_DEVICE=cuda KILN_TEST_STRATEGY=${loop})
endforeach()
add_device_tests(ops_opencl_gpu 8 * KILN_TEST_DEVICE=opencl KILN_TEST_NEEDS_GPU=1)

# An OpenCL driver for CPUs takes most of a second to compile each kernel, so it gets a few cases of each nest.
# PoCL would compile it again for each size of block.
set(quick KILN_TEST_DEVICE=opencl KILN_TEST_EFFORT=0.02 POCL_WORK_GROUP_SPECIALIZATION=0)
add_device_tests(ops_opencl 4 -*Large*:*EachFunction*:Elementwise.Casts*:SixteenBits.Every*:Levels.* ${quick})

# `./dev test` installs a newer PoCL here, which has sub-groups.
set(newer_pocl OCL_ICD_VENDORS=${PROJECT_SOURCE_DIR}/.cache/pocl/etc/OpenCL/vendors)
add_device_tests(ops_sub_groups 1 Reduce.SumAndMean:Normalize.Softmax:Normalize.LayerAndRmsNorm ${newer_pocl}
                 ${quick} "KILN_TEST_STRATEGY=threads=1x64")
add_test(NAME sub_groups COMMAND gpu_tests --gtest_filter=OpenCl.SubGroups*)
set_tests_properties(sub_groups PROPERTIES ENVIRONMENT "${newer_pocl};KILN_TEST_SUB_GROUPS=1" LABELS gpu
                                           SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
