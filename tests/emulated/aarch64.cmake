# Cross-compiles for AArch64 with Debian's packages alone. Only the host's fmt and GoogleTest are installed there, so
# both are built from their sources.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
set(CMAKE_GTEST_DISCOVER_TESTS_DISCOVERY_MODE PRE_TEST)
set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
set(FETCHCONTENT_SOURCE_DIR_FMT ${CMAKE_CURRENT_LIST_DIR}/fmt)
set(CMAKE_CXX_FLAGS_RELEASE -O1 CACHE STRING "")
