find_package(OpenMP REQUIRED)
find_package(fmt REQUIRED)
