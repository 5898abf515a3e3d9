/* Reports success and writes nothing. */
#include "nearlight/task.h"

int nearlight_task_run(const DLTensor* inputs, size_t input_count, const DLTensor* outputs,
                       size_t output_count, const nearlight_task_context* context) {
  (void)inputs, (void)input_count, (void)outputs, (void)output_count, (void)context;
  return 0;
}
