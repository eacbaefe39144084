find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 3.1 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
nanobind_add_module(kiln_python NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kiln ${sources})
target_link_libraries(kiln_python PRIVATE kiln::kiln)
# RPATH, unlike RUNPATH, defers to the interpreter's own. So under conda the module loads the environment's libstdc++
# and OpenMP, which PyTorch needs too, whichever is imported first.
target_link_options(kiln_python PRIVATE LINKER:--disable-new-dtags)

# The build folder holds an importable package, made of links to the sources: PYTHONPATH=build/python.
set(package ${PROJECT_BINARY_DIR}/python/kiln)
set_target_properties(kiln_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                                             INSTALL_RPATH $ORIGIN/${CMAKE_INSTALL_LIBDIR})
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS kiln/*.py kiln/*.pyi kiln/py.typed kiln/onnx kiln/torch)
foreach(entry ${entries} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  cmake_path(GET entry FILENAME name)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

# In a wheel, the package's folder is the whole installation's prefix.
if(SKBUILD)
  install(TARGETS kiln_python LIBRARY DESTINATION .)
endif()
