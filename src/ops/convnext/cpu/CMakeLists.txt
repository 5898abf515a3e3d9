set(sources backward.cpp depthwise.cpp forward.cpp gelu.cpp gemm.cpp image.cpp parameter_gradients.cpp plan.cpp
  pointwise.cpp)
target_sources(nearlight_ops PRIVATE ${sources})
target_link_libraries(nearlight_ops PRIVATE nearlight_blas OpenMP::OpenMP_CXX)
# These let selects and square roots vectorise. Unlike fast-math they keep NaN, Inf and the order of sums.
set_source_files_properties(${sources} TARGET_DIRECTORY nearlight_ops
  PROPERTIES COMPILE_OPTIONS "-fno-trapping-math;-fno-math-errno;-ffp-contract=fast")
