# A project of its own. After `cmake --install build --prefix PREFIX` in Nearlight's folder:
#   cmake -S examples/block_sparse -B example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build example
cmake_minimum_required(VERSION 3.24)
project(block_sparse LANGUAGES CXX)

find_package(nearlight REQUIRED)
add_executable(block_sparse block_sparse.cpp)
target_link_libraries(block_sparse PRIVATE nearlight::nearlight)
