# The benchmark's timing loop and its C++ contestants, as a module for the Python of the peers' prefix. See bench/run.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
# Hints, because on CMAKE_PREFIX_PATH the prefix would also supply Kiln's own dependencies.
find_package(dnnl 3.13 CONFIG REQUIRED HINTS ${KILN_BENCH_PEERS})
find_library(LIBXSMM xsmm REQUIRED HINTS ${KILN_BENCH_PEERS}/lib)

nanobind_add_module(kiln_bench NOMINSIZE NB_SUPPRESS_WARNINGS
  native/kiln.cpp native/libxsmm.cpp native/limits.cpp native/module.cpp native/onednn.cpp
  native/onednn_narrow.cpp native/onednn_recurrent.cpp)
target_link_libraries(kiln_bench PRIVATE kiln::kiln DNNL::dnnl ${LIBXSMM})
# By flag and not by path, so that at run time the OpenMP of the prefix serves everybody.
target_compile_options(kiln_bench PRIVATE ${OpenMP_CXX_FLAGS})
target_link_options(kiln_bench PRIVATE ${OpenMP_CXX_FLAGS})
set_source_files_properties(native/limits.cpp PROPERTIES COMPILE_OPTIONS "-march=native;-ffp-contract=fast")
