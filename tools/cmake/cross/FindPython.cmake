# Stands in for CMake's FindPython when the Python to build for cannot run on this machine.
# tools/wheels.py gives its folder and its version. These are the names that nanobind reads.
set(Python_FOUND TRUE)
set(Python_INTERPRETER_ID Python)
set(Python_VERSION ${TARGET_PYTHON_VERSION})
add_library(Python::Interpreter INTERFACE IMPORTED)  # must exist, but is never run
add_library(Python::Module INTERFACE IMPORTED)
add_library(Python::SABIModule INTERFACE IMPORTED)

# scikit-build-core has named the ABI of the Python that runs it. NB_SUFFIX names the target's.
set(SKBUILD_SOABI "")
if(WIN32)
  set(NB_SUFFIX_S .pyd)
  set(Python_INCLUDE_DIRS "${TARGET_PYTHON}/include")
  string(REPLACE . "" digits ${Python_VERSION})
  target_link_libraries(Python::Module INTERFACE "${TARGET_PYTHON}/libs/python${digits}.lib")
  target_link_libraries(Python::SABIModule INTERFACE "${TARGET_PYTHON}/libs/python3.lib")
else()
  set(NB_SUFFIX_S .abi3.so)
  set(Python_INCLUDE_DIRS "${TARGET_PYTHON}/include/python${Python_VERSION}")
endif()
