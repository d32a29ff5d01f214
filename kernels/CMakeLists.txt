# If this fails, as it does with no compiler, pyproject.toml has the package installed without the kernels.
cmake_minimum_required(VERSION 3.18)
project(torchstow_kernels LANGUAGES CXX)

option(STOW_EMULATE_AVX512 "Build the AVX-512 VNNI path against SIMDe, so that any AVX2 CPU can test it" OFF)
set(STOW_DRIVER "" CACHE FILEPATH "Link the kernels to this program, instead of binding them to PyTorch")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels need GCC or Clang. With Visual Studio, set CMAKE_ARGS=-TClangCL.")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Add a file, with GCC's spelling of its options. clang-cl takes those behind a prefix.
function(add_source file)
  set(options -Wall -Wextra -ffp-contract=fast ${ARGN})
  if(MSVC)
    list(TRANSFORM options PREPEND "/clang:")
  endif()
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${options}")
  set(sources ${sources} ${file} PARENT_SCOPE)
endfunction()

foreach(file check.cpp decoder.cpp embedding.cpp linear.cpp paths.cpp scalar.cpp)
  add_source(${file})
endforeach()
add_source(grid_search.cpp -ffp-contract=off -fno-trapping-math -fopenmp-simd)

# Only a path's own file gets its instruction set, so the library loads on any CPU of the architecture.
string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" processor)
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|amd64)$")
  add_compile_definitions(STOW_X86)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC keeps vectors on Windows's stack as if it were aligned for them (its bug 54412).
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
  add_source(avx2.cpp -mavx2 -mfma -mf16c)
  if(STOW_EMULATE_AVX512)
    add_compile_definitions(STOW_EMULATE_AVX512)
    add_source(avx512_vnni.cpp -mavx2 -mfma -Wno-psabi)
  else()
    set(avx512 -mfma -mavx512f -mavx512bw -mavx512vl)
    add_source(avx512.cpp ${avx512})
    add_source(avx512_vnni.cpp ${avx512} -mavx512vnni)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_compile_definitions(STOW_ARM)
  if(APPLE)
    add_source(neon.cpp)  # every such Mac has the dot product
  else()
    add_source(neon.cpp -march=armv8.2-a+dotprod)
  endif()
endif()

if(STOW_DRIVER)
  add_source(${STOW_DRIVER})
  add_executable(driver ${sources})
  target_include_directories(driver PRIVATE .)
else()
  add_source(binding.cpp)
  add_library(torchstow_kernels MODULE ${sources})
  set_target_properties(torchstow_kernels PROPERTIES PREFIX "lib")  # and .dll on Windows, .so elsewhere
  if(MINGW)
    target_link_options(torchstow_kernels PRIVATE -static)  # Python would not find MinGW's own DLLs
  endif()
  install(TARGETS torchstow_kernels LIBRARY DESTINATION torchstow)
endif()
