include(GoogleTest)
add_subdirectory(vir)
add_subdirectory(ops)
add_subdirectory(cpu)
