#include <algorithm>
#include <utility>

#include "core/workspace.hpp"
#include "ops/linalg/steps/steps.hpp"
#include "ops/linalg/tables.hpp"

namespace nearlight::linalg::steps {

Uploaded<SumsOnDevice> upload(const SumTable& table, Device device, std::optional<StreamView> only_stream) {
  if (!device.is_cuda()) return {};
  SumsOnDevice on_device{.count = std::ssize(table.sums)};
  std::vector<std::int64_t> first_tiles;
  first_tiles.reserve(table.sums.size());
  for (const Sum& sum : table.sums) {
    const std::int64_t length = sum.runs_along_rows() ? sum.columns : sum.rows;
    const std::int64_t lines = sum.runs_along_rows() ? sum.rows : sum.columns;
    first_tiles.push_back(on_device.tiles);
    on_device.tiles += ceil_div(length, kTileLength) * ceil_div(lines, kTileLines);
  }
  Tables tables;
  tables.add(table.sums, on_device.sums);
  tables.add(first_tiles, on_device.first_tiles);
  tables.add(table.summands, on_device.summands);
  tables.add(table.axes, on_device.axes);
  TableMemory memory = tables.upload(device, only_stream);
  return {on_device, std::move(memory)};
}

Uploaded<TruncationOnDevice> upload(const TruncationTable& table, Device device) {
  if (!device.is_cuda()) return {};
  std::vector<SpectrumGroup> groups(static_cast<std::size_t>(table.groups));
  for (const Spectrum& spectrum : table.spectra) {
    ++groups[spectrum.group].members;
    groups[spectrum.group].values += spectrum.length;
  }
  SpectrumGroup before;
  for (SpectrumGroup& group : groups) {
    group.first_member = before.members;
    group.first_value = before.values;
    before.members += std::exchange(group.members, 0);
    before.values += group.values;
  }
  TruncationOnDevice on_device;
  std::vector<std::int64_t> members(table.spectra.size());
  for (std::int64_t index = 0; index < std::ssize(members); ++index) {
    const Spectrum& spectrum = table.spectra[index];
    const TruncatedBlock& block = table.blocks[index];
    SpectrumGroup& group = groups[spectrum.group];
    members[group.first_member + group.members++] = index;
    on_device.most_entries =
        std::max(on_device.most_entries, spectrum.capacity * std::max(block.rows, block.columns));
  }
  Tables tables;
  tables.add(table.spectra, on_device.spectra);
  tables.add(table.blocks, on_device.blocks);
  tables.add(groups, on_device.groups);
  tables.add(members, on_device.members);
  TableMemory memory = tables.upload(device, std::nullopt);
  return {on_device, std::move(memory)};
}

TruncationWorkspace lay_out(const TruncationTable& table, void* memory) {
  const Spectrum last = table.spectra.empty() ? Spectrum{} : table.spectra.back();
  WorkspaceCarver carver(memory);
  return {carver.take<SingularValue>(last.offset + last.length), carver.take<Kept>(std::ssize(table.spectra)),
          carver.used_bytes()};
}

}  // namespace nearlight::linalg::steps
