cmake_minimum_required(VERSION 3.20)
project(openmmfalcon LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

pybind11_add_module(_native NO_EXTRAS cpp/module.cpp cpp/kernel.cpp cpp/context_loop.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
# These let the lane loops vectorise. Unlike -ffast-math, they keep NaN, infinity and the order of sums.
target_compile_options(_native PRIVATE -Wall -Wextra -fopenmp-simd -fno-math-errno -fno-trapping-math)
# A few rare operations, such as erf, are meant to run lane by lane.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
