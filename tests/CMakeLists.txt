include(GoogleTest)
add_subdirectory(vir)
