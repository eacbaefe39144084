cmake_minimum_required(VERSION 3.22)
project(kiln VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Deep-learning kernels, generated at run time")

option(KILN_BUILD_TESTS "Build the tests" OFF)
option(KILN_BUILD_PYTHON "Build the Python module" OFF)
set(KILN_SANITIZE "" CACHE STRING "address or thread: instrument the library, as ./dev sanitize does")
set(KILN_BENCH_PEERS "" CACHE PATH "Build the benchmark against the peers in this prefix, as bench/run does")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
# The interpreters must round as generated code does, so the compiler may not fuse multiplies and adds.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)

set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "Where libraries are installed, under the prefix")
include(GNUInstallDirs)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
file(RELATIVE_PATH command_to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
list(APPEND CMAKE_INSTALL_RPATH $ORIGIN/${command_to_library})

include(cmake/dependencies.cmake)

# The tests link these objects directly, to reach the internals that the shared library hides.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
add_library(kiln_core OBJECT ${core_sources})
target_include_directories(kiln_core PUBLIC include src)
target_link_libraries(kiln_core PUBLIC fmt::fmt OpenMP::OpenMP_CXX $<TARGET_NAME_IF_EXISTS:xbyak::xbyak> opencl::opencl ${CMAKE_DL_LIBS})
set_source_files_properties(src/api/device.cpp PROPERTIES COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")

add_library(kiln SHARED)
add_library(kiln::kiln ALIAS kiln)
target_link_libraries(kiln PRIVATE kiln_core)
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                       $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(kiln PUBLIC cxx_std_20)
set_target_properties(kiln PROPERTIES INSTALL_RPATH "") # Its host chooses the OpenMP runtime.
# OpenMP's threads outlive any call, and crash if their code is unloaded under them.
target_link_options(kiln PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
target_link_options(kiln PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
include(cmake/install.cmake)

add_subdirectory(frontends/onnx)
add_subdirectory(frontends/cli)
if(NOT SKBUILD)
  add_subdirectory(frontends/dnnl)
endif()

if(KILN_BUILD_PYTHON)
  add_subdirectory(frontends/python)
endif()

if(KILN_BENCH_PEERS)
  add_subdirectory(bench)
endif()

if(KILN_SANITIZE)
  enable_testing()
  add_subdirectory(tests/sanitized)
endif()

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
