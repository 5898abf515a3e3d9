/* Nearlight's C interface. Tensors are DLPack's (0.6 or 1.x), with the shapes, layouts and dtypes that
 * convnext.hpp and sol.hpp describe. Every function may be called from several threads at once. */
#ifndef NEARLIGHT_NEARLIGHT_H_
#define NEARLIGHT_NEARLIGHT_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add codes; any but NEARLIGHT_OK is a failure. */
typedef int32_t nearlight_status;
enum {
  NEARLIGHT_OK = 0,
  NEARLIGHT_INVALID_ARGUMENT = 1,
  NEARLIGHT_DEVICE_UNAVAILABLE = 2,
  NEARLIGHT_OUT_OF_MEMORY = 3,
  NEARLIGHT_DEVICE_ERROR = 4,
  NEARLIGHT_INTERNAL_ERROR = 5
};

/* The message of the calling thread's latest failure, or "". It lasts until that thread's next failure. */
const char* nearlight_last_error(void);

/* The library's release, as in "0.1.0". */
const char* nearlight_version(void);

/* 1 if this build holds the CUDA back end, else 0. */
int32_t nearlight_built_with_cuda(void);

/* 1 if the machine has an NVIDIA GPU, whether or not this build can use it, else 0. */
int32_t nearlight_machine_has_nvidia_gpu(void);

/* The number of GPUs that CUDA sees; 0 without a driver or in a build without CUDA. */
int32_t nearlight_cuda_device_count(void);

/* Where an operation runs, and the scratch memory that it may overwrite. */
typedef struct nearlight_context {
  void* stream;    /* a cudaStream_t; the CPU ignores it */
  void* workspace; /* on the tensors' device, aligned to 16 bytes */
  size_t workspace_bytes;
} nearlight_context;

/* For a float32 ConvNeXt branch, as convnext::Precision. */
enum { NEARLIGHT_PRECISION_ACCURATE = 0, NEARLIGHT_PRECISION_FAST = 1 };
enum { NEARLIGHT_GELU_ERF = 0, NEARLIGHT_GELU_TANH = 1 };

/* The caller's allocator, for scratch memory on the GPU of a call that has no workspace for it. `allocate`
 * gives memory that is aligned to 256 bytes and ready in the order of the call's stream, or null. Work on
 * that stream may still use it at `release`. Both run on the calling thread, before the call returns. */
typedef struct nearlight_allocator {
  void* (*allocate)(void* owner, size_t bytes);
  void (*release)(void* owner, void* memory);
  void* owner;
} nearlight_allocator;

/* A struct that begins with `struct_size` grows at its end in later releases. Zero it, and set `struct_size`
 * to its sizeof: a zero, or a field that the caller's header lacks, means the default. */
typedef struct nearlight_options {
  size_t struct_size;
  int32_t precision;             /* a NEARLIGHT_PRECISION_ value */
  int32_t cpu_threads;           /* 0 for OpenMP's count */
  const char* variant;           /* null for the best */
  nearlight_allocator allocator; /* zeros for the library's pool */
} nearlight_options;

/* The block's parameters, or their gradients. grn_weight and grn_bias are null in a block without GRN. */
typedef struct nearlight_convnext_parameters {
  const DLTensor* dwconv_weight;
  const DLTensor* dwconv_bias;
  const DLTensor* norm_weight;
  const DLTensor* norm_bias;
  const DLTensor* expand_weight;
  const DLTensor* expand_bias;
  const DLTensor* grn_weight;
  const DLTensor* grn_bias;
  const DLTensor* project_weight;
  const DLTensor* project_bias;
} nearlight_convnext_parameters;

typedef struct nearlight_convnext_saved {
  const DLTensor* normalized;
  const DLTensor* rstd;
  const DLTensor* expanded;    /* null only with kernels that compute Z again; see convnext::needs_expanded */
  const DLTensor* global_norm; /* null without GRN */
} nearlight_convnext_saved;

/* As convnext::Norm and convnext::Gradients. */
enum { NEARLIGHT_NORM_LAYER = 0, NEARLIGHT_NORM_RMS = 1, NEARLIGHT_NORM_SIMPLE = 2 };
enum { NEARLIGHT_GRADIENTS_ALL = 0, NEARLIGHT_GRADIENTS_INPUT = 1, NEARLIGHT_GRADIENTS_PARAMETERS = 2 };

/* How the depthwise filter lies along one axis, as convnext::FilterPlacement. */
typedef struct nearlight_filter_placement {
  int32_t dilation;    /* 0 for 1 */
  int32_t has_padding; /* 0 for a centred filter; then padding is 0 too */
  int32_t padding;     /* the zeros before the first pixel */
} nearlight_filter_placement;

typedef struct nearlight_convnext_forward_arguments {
  size_t struct_size;
  const DLTensor* x;
  nearlight_convnext_parameters parameters;
  const DLTensor* layer_scale;  /* null without layer scale */
  const DLTensor* sample_scale; /* null without drop path */
  const DLTensor* y;
  nearlight_convnext_saved saved; /* results for training; all null for inference */
  DLDataType branch_dtype;        /* zero for float32 */
  int32_t gelu;                   /* a NEARLIGHT_GELU_ value */
  float grn_eps;                  /* 0 for 1e-6 */
  float norm_eps;                 /* 0 for 1e-6 */
  int32_t norm;                   /* a NEARLIGHT_NORM_ value */
  nearlight_filter_placement vertical;
  nearlight_filter_placement horizontal;
  const DLTensor* pixel_tokens; /* null without a mask */
} nearlight_convnext_forward_arguments;

/* The ConvNeXt block's output. `options` may be null. Asking for the workspace's size checks all but the data
 * pointers. */
nearlight_status nearlight_convnext_forward_workspace_bytes(
    const nearlight_convnext_forward_arguments* arguments, const nearlight_options* options, size_t* bytes);
nearlight_status nearlight_convnext_forward(const nearlight_convnext_forward_arguments* arguments,
                                            const nearlight_options* options,
                                            const nearlight_context* context);

typedef struct nearlight_convnext_backward_arguments {
  size_t struct_size;
  const DLTensor* grad_y;
  const DLTensor* x;
  nearlight_convnext_parameters parameters;
  nearlight_convnext_saved saved;
  const DLTensor* sample_scale; /* null without drop path */
  const DLTensor* grad_x;
  nearlight_convnext_parameters grad_parameters; /* with both dwconv ones null, x is not read */
  int32_t gelu;                                  /* a NEARLIGHT_GELU_ value */
  float grn_eps;                                 /* 0 for 1e-6 */
  const DLTensor* layer_scale;                   /* null without layer scale */
  const DLTensor* grad_layer_scale;              /* likewise */
  int32_t norm;                                  /* a NEARLIGHT_NORM_ value */
  nearlight_filter_placement vertical;
  nearlight_filter_placement horizontal;
  int32_t wanted;               /* a NEARLIGHT_GRADIENTS_ value; the other results may be null */
  const DLTensor* pixel_tokens; /* null without a mask */
} nearlight_convnext_backward_arguments;

/* The ConvNeXt block's true gradient. `options` may be null. Asking for the workspace's size checks all
 * but the data pointers. */
nearlight_status nearlight_convnext_backward_workspace_bytes(
    const nearlight_convnext_backward_arguments* arguments, const nearlight_options* options, size_t* bytes);
nearlight_status nearlight_convnext_backward(const nearlight_convnext_backward_arguments* arguments,
                                             const nearlight_options* options,
                                             const nearlight_context* context);

enum { NEARLIGHT_SOL_CONVNEXTV2_INPUTS = 21, NEARLIGHT_SOL_CONVNEXTV2_GRADIENTS = 11 };

/* SOL-ExecBench L2/036. `inputs` is an array of its 21 tensors and `gradients` one of its 11 results, both in
 * the problem's order. */
nearlight_status nearlight_sol_convnextv2_backward_workspace_bytes(const DLTensor* inputs,
                                                                   double drop_path_prob, double eps,
                                                                   const DLTensor* gradients,
                                                                   const nearlight_options* options,
                                                                   size_t* bytes);
nearlight_status nearlight_sol_convnextv2_backward(const DLTensor* inputs, double drop_path_prob, double eps,
                                                   const DLTensor* gradients,
                                                   const nearlight_options* options,
                                                   const nearlight_context* context);

#ifdef __cplusplus
}
#endif

#endif /* NEARLIGHT_NEARLIGHT_H_ */
