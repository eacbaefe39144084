file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
add_executable(kiln_command ${command_sources})
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln)
target_link_libraries(kiln_command PRIVATE kiln::kiln fmt::fmt CLI11::CLI11 nlohmann_json::nlohmann_json)
# Optimizing CLI11's templates would double their build time for nothing.
set_source_files_properties(main.cpp trace.cpp PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS kiln_command)
