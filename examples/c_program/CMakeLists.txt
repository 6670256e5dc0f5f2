#   tensmith compile example:mobilenetv2 -o model.c
#   cmake -S examples/c_program -B build -DMODEL_DIR="$PWD"
#   cmake --build build
#   build/classify image.bin
cmake_minimum_required(VERSION 3.16)
project(classify C)

set(MODEL_DIR "${CMAKE_SOURCE_DIR}" CACHE PATH "The folder of model.c and model.h")
find_package(Threads REQUIRED)

add_library(model STATIC "${MODEL_DIR}/model.c")
target_include_directories(model PUBLIC "${MODEL_DIR}")
target_compile_options(model PRIVATE -O2)
target_link_libraries(model PUBLIC Threads::Threads)

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE model)
