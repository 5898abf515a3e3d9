file(GLOB sources CONFIGURE_DEPENDS *.cpp cpu/*.cpp small/*.cpp medium/*.cpp steps/*.cpp)
file(GLOB with_cuda CONFIGURE_DEPENDS vendor/*.cpp vendor/*.cu steps/*.cu medium/*.cu)
file(GLOB small CONFIGURE_DEPENDS small/*.cu)
# The first two have private names that their neighbours have too, and the third compiles to longer code beside its own.
file(GLOB apart small/multiply_f64.cu small/qr.cu medium/reduce.cu)
list(REMOVE_ITEM with_cuda ${apart})
list(REMOVE_ITEM small ${apart})
nearlight_part(linalg ${sources} WITH_CUDA ${with_cuda} LIBRARIES nearlight_blas)

if(NEARLIGHT_HAS_CUDA)
  # Three units, so that this folder is not the last to end on many cores.
  nearlight_add_unit(nearlight_linalg small ${small})
  nearlight_add_unit(nearlight_linalg apart ${apart})
  get_filename_component(toolkit "${CUDAToolkit_BIN_DIR}" DIRECTORY)
  target_compile_definitions(nearlight_linalg PRIVATE "NEARLIGHT_TOOLKIT_ROOT=\"${toolkit}\"")
endif()
