target_sources(nearlight_ops PRIVATE array.cpp cpu.cpp dispatch.cpp layout.cpp plan.cpp)
target_link_libraries(nearlight_ops PRIVATE OpenMP::OpenMP_CXX)

if(NEARLIGHT_HAS_CUDA)
  target_sources(nearlight_ops PRIVATE cuda/direct.cu cuda/tiled.cu)
  target_link_libraries(nearlight_ops PRIVATE nearlight_cudart)
endif()
