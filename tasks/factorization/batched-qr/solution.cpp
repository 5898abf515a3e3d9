#include "matmul/library_blocks.hpp"

namespace nearlight::blocks {
namespace {

void factorize(kit::Call& call) {
  const LibraryBatch batch(call);
  const TensorView a = batch.matrices(input(call, 0));
  const TensorView q = batch.matrices(output(call, 0));
  const TensorView r = batch.matrices(output(call, 1));
  const linalg::QrPlan* plan = batch.is_equal() ? nullptr : &batch.plan<linalg::QrPlan>();
  const Context context =
      context_with_scratch(call, plan == nullptr ? linalg::qr_workspace_bytes(a) : plan->workspace_bytes());
  if (call.only_sizes()) return;
  if (plan == nullptr) return linalg::qr(a, q, r, context);
  plan->run(a, q, r, context);
}

}  // namespace
}  // namespace nearlight::blocks

NEARLIGHT_ENTRY_WITH_SCRATCH(nearlight::blocks::factorize)
