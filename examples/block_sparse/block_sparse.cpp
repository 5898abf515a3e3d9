// One step of a tensor network: multiply two block-diagonal matrices, factorise the product, and keep its
// largest singular values across all blocks. It runs on a GPU if there is one.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <nearlight/array.hpp>
#include <nearlight/linalg.hpp>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace {

namespace linalg = nearlight::linalg;
using linalg::Block;
using nearlight::Array;
using nearlight::Device;
using nearlight::TensorView;

constexpr nearlight::DType kDType = nearlight::DType::f64;
constexpr std::size_t kKept = 32;

Array gaussian(std::int64_t count, Device device, std::mt19937& random) {
  std::vector<double> values(static_cast<std::size_t>(count));
  std::ranges::generate(values, [&] { return std::normal_distribution()(random); });
  return upload(TensorView::row_major(values.data(), kDType, Device::cpu(), {count}), device);
}

std::vector<double> on_host(const Array& array) {
  const Array copy = download(array.view());
  const auto* first = static_cast<const double*>(copy.view().data);
  return {first, first + copy.view().elements()};
}

double norm(std::span<const double> values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

bool truncate_a_product(Device device) {
  const std::vector<linalg::Shape> shapes{{14, 14}, {28, 28}, {20, 20}, {7, 7}, {1, 1}};
  const std::vector<Block> blocks = linalg::packed(shapes);  // column-major, one after another
  const std::int64_t elements = linalg::buffer_elements(blocks);
  std::int64_t rank = 0;
  for (const Block& block : blocks) rank += block.columns;
  const auto buffer = [&](std::int64_t length) { return Array(kDType, device, {length}); };

  // A real program keeps these plans for as long as its blocks keep their shapes.
  const linalg::MatmulPlan multiply(device, kDType, blocks, blocks, blocks);
  const linalg::QrPlan qr(device, kDType, blocks, blocks, blocks);
  const linalg::SvdPlan svd(device, kDType, blocks, blocks, blocks);

  // C = A B = Q R = Q W S Vh = U S Vh. None of these calls waits for the GPU.
  std::mt19937 random(1);
  const Array a = gaussian(elements, device, random);
  const Array b = gaussian(elements, device, random);
  const Array c = buffer(elements), q = buffer(elements), r = buffer(elements);
  const Array w = buffer(elements), s = buffer(rank), vh = buffer(elements), u = buffer(elements);
  multiply.run(a.view(), b.view(), c.view());
  qr.run(c.view(), q.view(), r.view());
  svd.run(r.view(), w.view(), s.view(), vh.view());
  multiply.run(q.view(), w.view(), u.view());

  // Truncating copies nothing: each block of U just has fewer columns.
  const std::vector<double> values = on_host(s);
  std::vector<double> sorted = values;
  std::ranges::sort(sorted, std::greater());
  std::vector<Block> kept_u = blocks;
  std::vector<linalg::Shape> core_shapes;
  auto own_values = values.begin();
  for (Block& block : kept_u) {
    block.columns = std::count_if(own_values, own_values + block.rows,
                                  [&](double value) { return value > sorted[kKept]; });
    own_values += block.rows;
    core_shapes.push_back({block.columns, block.rows});
    std::printf("block of %2ld keeps %2ld\n", block.rows, block.columns);
  }

  // What truncation loses, C − U (Uᴴ C), must be as large as the values that were dropped.
  const std::vector<Block> cores = linalg::packed(core_shapes);
  const Array core = buffer(linalg::buffer_elements(cores));
  linalg::MatmulPlan(device, kDType, kept_u, blocks, cores, linalg::Op::adjoint)
      .run(u.view(), c.view(), core.view());
  linalg::MatmulPlan(device, kDType, kept_u, cores, blocks).run(u.view(), core.view(), c.view(), {}, -1, 1);
  const double error = norm(on_host(c));
  const double dropped = norm(std::span(sorted).subspan(kKept));
  std::printf("on %s, kept %zu of %ld values: error %.9f, dropped %.9f\n", to_string(device).c_str(), kKept,
              rank, error, dropped);
  return std::abs(error - dropped) < 1e-10 * dropped;
}

}  // namespace

int main() try {
  return truncate_a_product(nearlight::why_unavailable(Device::cuda()) ? Device::cpu() : Device::cuda()) ? 0
                                                                                                         : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
