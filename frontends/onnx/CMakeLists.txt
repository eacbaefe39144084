# The importer is part of libkiln, but sees only the public headers.
file(GLOB_RECURSE onnx_sources CONFIGURE_DEPENDS *.cpp)
add_library(kiln_onnx OBJECT ${onnx_sources})
target_include_directories(kiln_onnx PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(kiln_onnx PRIVATE fmt::fmt protozero::protozero)
# Its time goes into copying weights, not into its own code.
target_compile_options(kiln_onnx PRIVATE $<$<CONFIG:Release>:-Os>)
target_link_libraries(kiln PRIVATE kiln_onnx)
