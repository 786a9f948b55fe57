cmake_minimum_required(VERSION 3.18)
project(outsize LANGUAGES CXX)

option(OUTSIZE_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
# The compiler may not fuse or reorder floating-point operations: every build gives the same bits.
target_compile_options(settings INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${OUTSIZE_WERROR}>:-Werror>)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings/attention.cpp csrc/bindings/experts.cpp csrc/bindings/module.cpp
  csrc/bindings/training.cpp
  csrc/compression.cpp csrc/dispatch.cpp csrc/experts.cpp csrc/heads.cpp csrc/low_rank.cpp
  csrc/os.cpp csrc/reader.cpp csrc/routing.cpp csrc/sampling.cpp csrc/scalar_math.cpp csrc/team.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)

function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels/kernels.cpp)
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_compile_options(kernels_${isa} PRIVATE -DOUTSIZE_ISA=${isa} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -DOUTSIZE_SIMD_AVX512 ${avx2} -mavx512f -mavx512bw -mavx512vl)
  add_kernels(avx2 -DOUTSIZE_SIMD_AVX2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
endif()

install(TARGETS _native LIBRARY DESTINATION outsize)
