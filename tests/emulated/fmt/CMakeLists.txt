# Builds fmt from the host's headers, once rather than in every file that includes them.
file(CONFIGURE OUTPUT format.cpp CONTENT "#define FMT_HEADER_ONLY\n#include <fmt/format.h>\n")
add_library(fmt STATIC ${CMAKE_CURRENT_BINARY_DIR}/format.cpp)
target_compile_options(fmt PRIVATE -fkeep-inline-functions -w)
add_library(fmt::fmt ALIAS fmt)
