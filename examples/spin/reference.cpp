#include <nearlight/task.h>

#include <cstring>

int nearlight_task_run(const DLTensor* inputs, size_t /*input_count*/, const DLTensor* outputs,
                       size_t /*output_count*/, const nearlight_task_context* /*context*/) {
  std::memcpy(outputs[0].data, inputs[0].data, inputs[0].shape[0] * inputs[0].dtype.bits / 8);
  return 0;
}
