cmake_minimum_required(VERSION 3.18...3.31)
project(hotcold LANGUAGES CXX)

option(HOTCOLD_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/attention.cpp csrc/axpy.cpp csrc/bindings.cpp csrc/dot.cpp csrc/multipliers.cpp
  csrc/pool.cpp csrc/isa/choose.cpp csrc/isa/portable.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

# Without contraction the compiler cannot round a loop's body and its tail differently.
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno
  -fno-trapping-math $<$<BOOL:${HOTCOLD_WERROR}>:-Werror>)

# Only this file may use AVX2, so that the module also loads on older processors.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(_native PRIVATE csrc/isa/avx2.cpp)
  set_source_files_properties(csrc/isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  target_compile_definitions(_native PRIVATE HOTCOLD_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION hotcold/backends)
