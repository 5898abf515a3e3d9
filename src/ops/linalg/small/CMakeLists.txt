target_sources(nearlight_ops PRIVATE schedule.cpp)
if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_ops PRIVATE factorize.cu multiply.cu multiply_f64.cu qr.cu svd.cu)
endif()
