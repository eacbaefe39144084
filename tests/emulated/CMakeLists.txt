# The tests under emulated CPUs. Only `ctest -C emulated -L emulated` runs them, as `./dev emulate` does.
function(add_emulated_test name level effort)
  add_test(NAME ${name} CONFIGURATIONS emulated COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS emulated ENVIRONMENT "KILN_TEST_ISA=${level};KILN_TEST_EFFORT=${effort}")
endfunction()

# Every lowering at every tail, and a little of every nest.
set(lowerings Operations.*:Memory.*)
set(compact Levels.*-Levels.Dense*)

# KILN_ISA stays unset, so each CPU must be found to have this level, and faults on any instruction beyond it.
function(test_on cpu level lowerings operators effort)
  add_emulated_test(${cpu}_lowerings ${level} ${effort} ${ARGN} $<TARGET_FILE:vir_tests> --gtest_filter=${lowerings})
  add_emulated_test(${cpu}_operators ${level} ${effort} ${ARGN} $<TARGET_FILE:ops_test> --gtest_filter=${operators})
  if(NOT level IN_LIST native_levels)
    add_emulated_test(${cpu}_tiles ${level} ${effort} ${ARGN} $<TARGET_FILE:cpu_tests> --gtest_filter=Tiles.*)
    if(operators MATCHES ^Levels)
      add_emulated_test(${cpu}_hard_cases ${level} 0.02 ${ARGN} $<TARGET_FILE:ops_test> --gtest_filter=HardCase.*:Graphs.Random-*Large*)
    endif()
  endif()
endfunction()

function(test_inner_loops name cores)
  add_emulated_test(${name}_inner_loops "" 1 python3 ${CMAKE_CURRENT_SOURCE_DIR}/inner_loops.py
                    ${CMAKE_SYSTEM_PROCESSOR} ${cores} ${ARGN} $<TARGET_FILE:ops_test> --gtest_filter=Levels.Dense*)
endfunction()

if(CMAKE_CROSSCOMPILING)
  # No native run covers this architecture, so it gets nearly all the tests. qemu can't start a death test's process.
  set(qemu ${CMAKE_CROSSCOMPILING_EMULATOR})
  test_on(cortex-a53 neon -Settings.*:GeneratedCode.* -*Large* 0.1 ${qemu} -cpu cortex-a53)
  
  set(dots Levels.*:Integers.*Pairing:CodedWeights.Every*:SixteenBits.Widened*-Levels.Dense*)
  test_on(neoverse-n1 neon Operations.* ${dots} 0.1 ${qemu} -cpu neoverse-n1)
  test_on(max neon Operations.* ${dots} 0.1 ${qemu} -cpu max,sve=off,sme=off,pauth=off)
  test_inner_loops(neon cortex-a72 ${qemu} -cpu cortex-a72)
  test_inner_loops(neon_extended neoverse-n2,neoverse-v1,neoverse-v2 ${qemu} -cpu max,sve=off,sme=off,pauth=off)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  test_on(penryn sse41 ${lowerings} ${compact} 1 qemu-x86_64 -cpu Penryn,check=off)
  # qemu 7.2 reads the lanes that vmaskmovps leaves out, and so faults on the tests' guard pages.
  set(bochs ${CMAKE_CURRENT_SOURCE_DIR}/run-emulated --cpu)
  test_on(sandy_bridge avx ${lowerings} ${compact} 1 ${bochs} corei7_sandy_bridge_2600k)
  test_on(haswell avx2 ${lowerings} ${compact} 1 ${bochs} corei7_haswell_4770)
  test_on(arrow_lake avx2_vnni Operations.Dot* ${compact} 1 ${bochs} arrow_lake)
  test_on(skylake_x avx512 ${lowerings} ${compact} 1 ${bochs} corei7_skylake_x)
  test_on(icelake avx512_vnni Operations.Dot* ${compact} 1 ${bochs} corei7_icelake_u)
  test_on(sapphire_rapids amx Operations.*Products:Operations.Conversions ${compact} 1 ${bochs} sapphire_rapids)
  test_inner_loops(sse41 nehalem qemu-x86_64 -cpu Penryn,check=off)
  test_inner_loops(avx sandybridge qemu-x86_64 -cpu SandyBridge,check=off)
  test_inner_loops(avx2 skylake,znver3 qemu-x86_64 -cpu Haswell,check=off)
  # qemu has neither VNNI nor AVX-512, and no file comes out of Bochs.
  function(test_native_inner_loops level flag cores)
    file(STRINGS /proc/cpuinfo has_level REGEX ${flag} LIMIT_COUNT 1)
    if(has_level)
      test_inner_loops(${level} ${cores} env KILN_ISA=${level})
    endif()
  endfunction()
  test_native_inner_loops(avx2_vnni avx_vnni alderlake)
  test_native_inner_loops(avx512 avx512bw skylake-avx512)
  test_native_inner_loops(avx512_vnni avx512_vnni icelake-server)
  test_native_inner_loops(avx512_bf16 avx512_bf16 sapphirerapids)
  file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512bw LIMIT_COUNT 1)
  if(has_avx512)
    add_emulated_test(amx_inner_loops "" 1 python3 ${CMAKE_CURRENT_SOURCE_DIR}/inner_loops.py x86_64 sapphirerapids
                      $<TARGET_FILE:cpu_tests> --gtest_filter=Tiles.Matrix*)
  endif()
endif()
