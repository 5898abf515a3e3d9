#include "convnext/model_inputs.hpp"

namespace nearlight::tasks::convnext {
namespace {

void make_inputs(Executor& run, kit::TensorList /*none*/, kit::TensorList made,
                 const nearlight_task_context& context) {
  kit::Random random(context.seed);
  const ModelInputs in = read_model_inputs(made);
  draw(run, in, random);
  fill_image(run, in.shape, image_of_bchw<Bfloat16>(made.next(), in.shape), random.split(), 1);
}

}  // namespace
}  // namespace nearlight::tasks::convnext

NEARLIGHT_EXPORT(nearlight::tasks::convnext::make_inputs)
