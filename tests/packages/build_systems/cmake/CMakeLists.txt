cmake_minimum_required(VERSION 3.18)
project(demo LANGUAGES CXX CUDA)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "from importlib import util; print(util.find_spec('torch').origin)"
  OUTPUT_VARIABLE torch_init OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(torch_root "${torch_init}" DIRECTORY)
find_package(Torch REQUIRED PATHS "${torch_root}")

file(GLOB sources *.cpp *.cu)
python_add_library(demo MODULE WITH_SOABI ${sources})
target_compile_features(demo PRIVATE cxx_std_17 cuda_std_17)
target_link_libraries(demo PRIVATE torch)
install(TARGETS demo DESTINATION .)
