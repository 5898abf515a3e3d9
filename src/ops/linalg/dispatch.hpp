// From checked batches to a back end: the CPU's, Nearlight's kernels, or the vendor's libraries.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/argument_checker.hpp"
#include "nearlight/runtime.hpp"
#include "ops/linalg/batch.hpp"
#include "ops/linalg/medium/medium.hpp"
#include "ops/linalg/steps/steps.hpp"
#include "runtime/scratch.hpp"

namespace nearlight::linalg {

/// The caller's workspace, or else scratch memory.
class Workspace {
 public:
  Workspace(const ArgumentChecker& check, const Context& given, std::size_t bytes) : context_(given) {
    if (bytes == 0) return;
    if (given.workspace != nullptr) {
      check.workspace(given, bytes);
      return;
    }
    own_ = Scratch(check.device(), bytes, given.stream);
    context_ = {.stream = given.stream, .workspace = own_.data(), .workspace_bytes = bytes};
  }

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  Context context_;
  Scratch own_;
};

// The device must be the current one.

void multiply(const EqualProducts& batch, const ProductOperands& operands, Device device, StreamView stream);

std::size_t workspace_bytes(Job job, const EqualFactorizations& batch, Device device);
void factorize(const ArgumentChecker& check, Job job, const EqualFactorizations& batch,
               const FactorizationOperands& operands, const Context& context);
void solve(Job job, const EqualSystems& batch, const SystemOperands& operands, Device device,
           StreamView stream);

/// Whether the stream's work goes into a CUDA graph.
bool is_capturing(Device device, StreamView stream);

/// A graph reads a plan's tables at every replay, so it keeps the plan. That is freed when the next one is
/// made.
void keep_for_graph(Device device, StreamView stream, const std::shared_ptr<const void>& plan);

/// A ragged batch, split between the back ends.
template <class Item>
struct RaggedBatch {
  Device device{};
  std::vector<Item> one_by_one{};  ///< all on the CPU; on a GPU the large ones, largest first
  std::vector<small::Group> groups{};
  const Item* table = nullptr;  ///< of the groups' matrices, on the GPU
  const std::int64_t* first_terms =
      nullptr;           ///< with it, the one group counts sums of the products in `table`
  TableMemory memory{};  ///< unless another batch holds its tables
  std::size_t workspace_bytes = 0;
};

/// Its workspace is that of the small ones, and then that of the medium ones.
struct RaggedFactorizations : RaggedBatch<Factorization> {
  medium::Waves medium{};
  std::size_t small_workspace_bytes = 0;
};

/// A batch for `only_stream` is ready in that stream's order and must end before it. Any other is ready at
/// once.
RaggedBatch<Product> prepare(std::vector<Product> products, Device device,
                             std::optional<StreamView> only_stream);
/// Rounds of `Pairing`s. On a GPU their offsets count from the same operands, and the first batch takes all
/// terms of the small results. It also holds the others' tables.
std::vector<RaggedBatch<Product>> prepare(std::vector<std::vector<Product>> rounds, Device device,
                                          std::optional<StreamView> only_stream);
RaggedFactorizations prepare(Job job, std::vector<Factorization> matrices, Device device,
                             std::optional<StreamView> only_stream);
RaggedBatch<System> prepare(Job job, std::vector<System> systems, Device device,
                            std::optional<StreamView> only_stream);

void multiply(const RaggedBatch<Product>& batch, const ProductOperands& operands, StreamView stream);
void factorize(const ArgumentChecker& check, Job job, const RaggedFactorizations& batch,
               const FactorizationOperands& operands, const Context& context);
void solve(Job job, const RaggedBatch<System>& batch, const SystemOperands& operands, StreamView stream);

void truncate(const TruncationTable& table, const steps::TruncationOnDevice& on_device,
              const TruncationOperands& operands, Device device, const Context& context);
void add_up(const SumTable& table, const steps::SumsOnDevice& on_device, const SumOperands& operands,
            Device device, StreamView stream);

}  // namespace nearlight::linalg
