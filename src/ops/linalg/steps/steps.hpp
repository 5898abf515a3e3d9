// The kernels of `combine` and of the truncation. Their tables are host arithmetic and exist in every build;
// the run functions exist only with CUDA. They neither allocate nor wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/host_device.hpp"
#include "ops/linalg/multiplets.hpp"
#include "ops/linalg/sums.hpp"
#include "ops/linalg/tables.hpp"
#include "ops/linalg/truncation.hpp"

namespace nearlight::linalg::steps {

/// A warp takes a tile of a sum: so many entries along the result's memory, in so many lines.
inline constexpr int kTileLength = 32;
inline constexpr int kTileLines = 8;

struct SumsOnDevice {
  const Sum* sums = nullptr;
  const std::int64_t* first_tiles = nullptr;
  const Summand* summands = nullptr;
  const SourceAxis* axes = nullptr;
  std::int64_t count = 0;
  std::int64_t tiles = 0;
};

/// Runs of the table `members`, and of the values in their sorted order.
struct SpectrumGroup {
  std::int64_t first_member = 0;
  std::int64_t members = 0;
  std::int64_t first_value = 0;
  std::int64_t values = 0;
};

struct TruncationOnDevice {
  const Spectrum* spectra = nullptr;
  const TruncatedBlock* blocks = nullptr;
  const SpectrumGroup* groups = nullptr;
  const std::int64_t* members = nullptr;
  std::int64_t most_entries = 0;  ///< in the results of a block
};

/// A table's copy on a GPU. On the CPU it is empty.
template <class OnDevice>
struct Uploaded {
  OnDevice tables{};
  TableMemory memory{};
};

Uploaded<SumsOnDevice> upload(const SumTable& table, Device device, std::optional<StreamView> only_stream);
Uploaded<TruncationOnDevice> upload(const TruncationTable& table, Device device);

struct TruncationWorkspace {
  SingularValue* sorted = nullptr;
  Kept* kept = nullptr;
  std::size_t bytes = 0;
};

/// Without memory it only counts.
TruncationWorkspace lay_out(const TruncationTable& table, void* memory);

void add_up(DType dtype, const SumsOnDevice& table, const SumOperands& operands, StreamView stream);
void truncate(const TruncationTable& table, const TruncationOnDevice& on_device,
              const TruncationOperands& operands, const Context& context);

}  // namespace nearlight::linalg::steps
