# Each dependency is an installed package if there is one, and otherwise a pinned release from GitHub.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Downloads a release, which is built only as far as Kiln needs it and is never installed.
# With HEADERS, its own build is ignored and that folder becomes the target NAME::NAME.
function(kiln_download name repository tag)
  cmake_parse_arguments(PARSE_ARGV 3 release "" HEADERS "")
  message(STATUS "${name} is not installed: using ${repository} ${tag}")
  FetchContent_Declare(${name} URL https://github.com/${repository}/archive/${tag}.tar.gz SOURCE_SUBDIR no-build)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source BINARY_DIR binary)
  if(release_HEADERS)
    kiln_header_library(${name} ${source}/${release_HEADERS})
  else()
    set(BUILD_SHARED_LIBS OFF)
    add_subdirectory(${source} ${binary} EXCLUDE_FROM_ALL)
  endif()
endfunction()

function(kiln_header_library name folder)
  add_library(${name}::${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${name}::${name} INTERFACE ${folder})
endfunction()

macro(kiln_dependency name oldest_version)
  find_package(${name} ${oldest_version} CONFIG QUIET)
  if(NOT ${name}_FOUND)
    kiln_download(${name} ${ARGN})
  endif()
endmacro()

find_package(OpenMP REQUIRED)
kiln_dependency(fmt 9 fmtlib/fmt 10.2.1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  kiln_dependency(xbyak 6.68 herumi/xbyak v7.07 HEADERS .)
endif()
kiln_dependency(CLI11 2.1 CLIUtils/CLI11 v2.4.2 HEADERS include)
kiln_dependency(nlohmann_json 3.10 nlohmann/json v3.11.3 HEADERS include)

# protozero installs no CMake package.
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp)
if(PROTOZERO_INCLUDE_DIR)
  kiln_header_library(protozero ${PROTOZERO_INCLUDE_DIR})
else()
  kiln_download(protozero mapbox/protozero v1.7.1 HEADERS include)
endif()

# Only the headers: the driver is opened at run time.
find_path(OPENCL_INCLUDE_DIR CL/cl.h)
if(OPENCL_INCLUDE_DIR)
  kiln_header_library(opencl ${OPENCL_INCLUDE_DIR})
else()
  kiln_download(opencl KhronosGroup/OpenCL-Headers v2024.10.24 HEADERS .)
endif()

if(KILN_BUILD_TESTS)
  kiln_dependency(GTest 1.11 google/googletest v1.14.0)
endif()
