#include "matmul/library_blocks.hpp"

namespace nearlight::blocks {
namespace {

void factorize(kit::Call& call) {
  const LibraryBatch batch(call);
  const TensorView a = batch.matrices(input(call, 0));
  const TensorView u = batch.matrices(output(call, 0));
  const TensorView s = batch.values(output(call, 1));
  const TensorView vh = batch.matrices(output(call, 2));
  const linalg::SvdPlan* plan = batch.is_equal() ? nullptr : &batch.plan<linalg::SvdPlan>();
  const Context context =
      context_with_scratch(call, plan == nullptr ? linalg::svd_workspace_bytes(a) : plan->workspace_bytes());
  if (call.only_sizes()) return;
  if (plan == nullptr) return linalg::svd(a, u, s, vh, context);
  plan->run(a, u, s, vh, context);
}

}  // namespace
}  // namespace nearlight::blocks

NEARLIGHT_ENTRY_WITH_SCRATCH(nearlight::blocks::factorize)
