#include "matmul/library_blocks.hpp"

namespace nearlight::blocks {
namespace {

void multiply(const kit::Call& call) {
  const LibraryBatch batch(call);
  const TensorView a = batch.matrices(input(call, 0));
  const TensorView b = batch.matrices(input(call, 1));
  const TensorView c = batch.matrices(output(call, 0));
  const Context context{.stream = {call.context().stream}};
  if (batch.is_equal()) return linalg::matmul(a, b, c, context);
  batch.plan<linalg::MatmulPlan>().run(a, b, c, context);
}

}  // namespace
}  // namespace nearlight::blocks

NEARLIGHT_ENTRY(nearlight::blocks::multiply)
