cmake_minimum_required(VERSION 3.18...3.31)
project(hotcold LANGUAGES CXX)

option(HOTCOLD_WERROR "Treat compiler warnings as errors" OFF)

# MSVC lacks the vector extensions of GCC and clang. GCC for Windows spills AVX registers to a stack
# that it has not aligned for them, which crashes.
if(WIN32 AND (MSVC OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows only clang++ can compile hotcold, and ${CMAKE_CXX_COMPILER} was "
    "chosen. Unset CXX and CMAKE_TOOLCHAIN_FILE, and pip will fetch a compiler by itself.")
endif()

find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# nanobind 3.1 names stderr without this header, which the stable ABI's Python.h leaves out.
add_compile_options("SHELL:-include cstdio")

nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  csrc/attention.cpp csrc/axpy.cpp csrc/bind_attention.cpp csrc/bind_elementwise.cpp
  csrc/bind_experts.cpp csrc/bind_preparing.cpp csrc/bind_program.cpp csrc/bind_recurrent.cpp
  csrc/bind_scattered.cpp csrc/bindings.cpp csrc/indexed_attention.cpp csrc/latent_attention.cpp
  csrc/ngram.cpp csrc/scattered_attention.cpp csrc/source_matrix.cpp
  csrc/chooser.cpp csrc/delta.cpp csrc/dot.cpp csrc/experts.cpp csrc/logits.cpp csrc/look_up.cpp
  csrc/mamba.cpp csrc/mapping_guard.cpp csrc/multipliers.cpp csrc/plane_product.cpp
  csrc/planes.cpp csrc/pool.cpp csrc/selection.cpp csrc/trellis_dot.cpp csrc/trellis_encoder.cpp
  csrc/trellis_planes.cpp csrc/vectors.cpp csrc/isa/choose.cpp csrc/isa/portable.cpp
  csrc/system/faults_$<IF:$<PLATFORM_ID:Windows>,windows,posix>.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

# Zig links its own C++ library in, whose operator new and exceptions must not be mixed with those
# of other modules, as Linux's loader would.
if(ZIG AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__native; local: *; };")
  target_link_options(_native PRIVATE LINKER:--version-script=exports.map)
elseif(ZIG AND APPLE)
  # Replaces nanobind's list of Python's symbols, which Zig's linker cannot read.
  set_property(TARGET _native PROPERTY LINK_OPTIONS LINKER:-undefined,dynamic_lookup)
endif()

# Without contraction the compiler cannot round a loop's body and its tail differently.
target_compile_options(_native PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno
  -fno-trapping-math $<$<BOOL:${HOTCOLD_WERROR}>:-Werror>)

# Adds csrc/isa/NAME.cpp if the compiler has its instructions, which `statement` tries out. Only
# that file gets the flags that follow, so that the module also loads on older processors.
include(CheckCXXSourceCompiles)
function(add_kernels name header statement)
  string(TOUPPER "HOTCOLD_${name}" flag)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("#include <${header}>\nint main() { ${statement}; }" ${flag})
  if(${flag})
    target_sources(_native PRIVATE csrc/isa/${name}.cpp)
    set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
    target_compile_definitions(_native PRIVATE ${flag})
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 immintrin.h "volatile __m256 x = {}; x = _mm256_fmadd_ps(x, x, x)"
    -mavx2 -mfma -mf16c)
  if(HOTCOLD_AVX2)
    add_kernels(avx512 immintrin.h "volatile __m512i x = {}; x = _mm512_dpbusd_epi32(x, x, x)"
      -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  if(ZIG)
    set(dot_products -mcpu=baseline+v8_2a+dotprod)
  else()
    set(dot_products -march=armv8.2-a+dotprod)
  endif()
  add_kernels(neon arm_neon.h
    "volatile int32x4_t x = {}; x = vdotq_s32(x, vdupq_n_s8(1), vdupq_n_s8(1))"
    ${dot_products})
  # GCC's first scheduling pass moves so many loads forward that the sums spill.
  set_property(SOURCE csrc/isa/neon.cpp APPEND PROPERTY COMPILE_OPTIONS
    $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

install(TARGETS _native LIBRARY DESTINATION hotcold/backends)
