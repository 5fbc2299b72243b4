cmake_minimum_required(VERSION 3.18)
project(aiogpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
# Its reference counts do not tell the pump which drop is the last, and so might block the loop.
if(Python_SOABI MATCHES "^cpython-[0-9]+t")
  message(FATAL_ERROR "aiogpu does not support free-threaded Python. Use a build with the GIL.")
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS aiogpu/_pump/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE aiogpu/_pump)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION aiogpu/_pump)
