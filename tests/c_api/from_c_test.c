/* The SOL entry, called from C. With x_normalized all zeros and the rest all ones, LayerNorm passes no
 * gradient on, so dx is dy. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "nearlight/nearlight.h"

/* C = K = 8 and W = 2, so the largest tensor is the filter. */
enum { kInputs = NEARLIGHT_SOL_CONVNEXTV2_INPUTS, kTensors = kInputs + NEARLIGHT_SOL_CONVNEXTV2_GRADIENTS };
enum { kLargest = 8 * 49, kNormalized = 6 };

/* A rank, then the extents. */
static int64_t image[] = {4, 1, 8, 1, 2}, tokens[] = {4, 1, 1, 2, 8}, statistic[] = {4, 1, 1, 2, 1};
static int64_t row[] = {4, 1, 1, 1, 8}, one[] = {4, 1, 1, 1, 1}, filter[] = {4, 8, 1, 7, 7};
static int64_t vector[] = {1, 8}, matrix[] = {2, 8, 8};
static int64_t* const shapes[kTensors] = {
    image,  image,  image,  tokens, statistic, statistic, tokens, tokens, tokens, tokens, row,
    one,    row,    tokens, tokens, filter,    vector,    matrix, row,    matrix, one,    image,
    filter, vector, vector, vector, matrix,    vector,    row,    row,    matrix, vector};

static float values[kTensors][kLargest];
static DLTensor tensors[kTensors];

static int fail(const char* what) {
  fprintf(stderr, "%s: %s\n", what, nearlight_last_error());
  return 1;
}

int main(void) {
  for (int t = 0; t < kTensors; ++t) {
    for (int i = 0; i < kLargest; ++i) values[t][i] = t < kInputs ? (float)(t != kNormalized) : NAN;
    tensors[t] = (DLTensor){.data = values[t],
                            .device = {kDLCPU, 0},
                            .ndim = (int)shapes[t][0],
                            .dtype = {kDLFloat, 32, 1},
                            .shape = shapes[t] + 1};
  }
  const DLTensor* gradients = tensors + kInputs;
  const nearlight_options options = {.struct_size = sizeof(options), .cpu_threads = 2};
  nearlight_context context = {0};
  if (nearlight_sol_convnextv2_backward_workspace_bytes(tensors, 0.5, 1e-6, gradients, &options,
                                                        &context.workspace_bytes) != NEARLIGHT_OK) {
    return fail("asking for the workspace");
  }
  if (nearlight_sol_convnextv2_backward(tensors, 0.5, 1e-6, gradients, &options, &context) !=
      NEARLIGHT_INVALID_ARGUMENT) {
    return fail("a null workspace was taken");
  }
  context.workspace = malloc(context.workspace_bytes);
  const nearlight_status status =
      nearlight_sol_convnextv2_backward(tensors, 0.5, 1e-6, gradients, &options, &context);
  free(context.workspace);
  if (status != NEARLIGHT_OK) return fail("the call");
  for (int i = 0; i < 16; ++i) {
    if (!(fabsf(values[kInputs][i] - 1) < 1e-2F)) return fail("grad_x is not dy");
    /* Two tokens, each scaled by 1 / (1 − 0.5). */
    if (values[kTensors - 1][i % 8] != 4) return fail("grad_pwconv2_bias is not 4");
  }
  return 0;
}
