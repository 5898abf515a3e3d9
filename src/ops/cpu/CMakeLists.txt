# What the operations' CPU back ends share.
target_sources(nearlight_ops PRIVATE fork.cpp serial_blas.cpp)
target_link_libraries(nearlight_ops PRIVATE nearlight_blas OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
