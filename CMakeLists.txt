cmake_minimum_required(VERSION 3.18)
project(outsize LANGUAGES CXX)

option(OUTSIZE_WERROR "Treat compiler warnings as errors" OFF)
set(OUTSIZE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize")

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
  -ffp-contract=off -fno-math-errno -fsigned-char
  -Wall -Wextra $<$<BOOL:${OUTSIZE_WERROR}>:-Werror>)
if(OUTSIZE_SANITIZE)
  target_compile_options(settings INTERFACE
    -fsanitize=${OUTSIZE_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -DOUTSIZE_LOOPS)
  target_link_options(settings INTERFACE -fsanitize=${OUTSIZE_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/bindings/*.cpp)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE settings Threads::Threads)

function(add_kernels source isa)
  add_library(${source}_${isa} OBJECT csrc/kernels/${source}.cpp)
  target_link_libraries(${source}_${isa} PRIVATE settings)
  target_compile_options(${source}_${isa} PRIVATE -DOUTSIZE_ISA=${isa} ${ARGN})
  target_link_libraries(_native PRIVATE ${source}_${isa})
endfunction()

add_kernels(kernels portable -O2)
add_kernels(optimisers portable -O2)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -DOUTSIZE_SIMD_AVX512 ${avx2} -mavx512f -mavx512bw -mavx512vl)
  set(avx512_vnni ${avx512} -DOUTSIZE_VNNI -mavx512vnni)
  add_kernels(kernels avx2 -DOUTSIZE_SIMD_AVX2 ${avx2})
  add_kernels(optimisers avx2 -DOUTSIZE_SIMD_AVX2 ${avx2})
  add_kernels(kernels avx512 ${avx512})
  add_kernels(optimisers avx512 ${avx512})
  add_kernels(refined avx_vnni -DOUTSIZE_SIMD_AVX2 ${avx2} -DOUTSIZE_VNNI -mavxvnni)
  add_kernels(refined avx512_vnni ${avx512_vnni})
  add_kernels(refined amx ${avx512_vnni} -DOUTSIZE_AMX -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(kernels neon -DOUTSIZE_SIMD_NEON -march=armv8.2-a+dotprod)
  add_kernels(optimisers neon -DOUTSIZE_SIMD_NEON -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION outsize)

# The type stub is made by importing the module, which cross and sanitizer builds cannot do.
if(NOT CMAKE_CROSSCOMPILING AND NOT OUTSIZE_SANITIZE)
  set(stub ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi)
  nanobind_add_stub(stub MODULE _native OUTPUT ${stub}
    PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
  install(FILES ${stub} DESTINATION outsize)
  if(SKBUILD_STATE STREQUAL "editable")  # mypy looks for it beside the sources.
    install(CODE "file(COPY \"${stub}\" DESTINATION \"${PROJECT_SOURCE_DIR}/src/outsize\")")
  endif()
endif()
