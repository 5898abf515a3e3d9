// A lane hashes one n-gram for one head. The warp then copies its 32 rows, which lie end to end in the
// result.
#include "kit/gpu/map.cuh"
#include "kit/gpu/team.cuh"

using namespace nearlight::kit;

namespace {

constexpr int kAhead = 5;

template <int Width>
struct Embed {
  Array<Bfloat16, 4> tables;
  Array<int, 2> tokens;
  const Index* multipliers;
  Array<int, 2> sizes;
  Bfloat16* embeddings;
  int rows;
  Divisor packs;

  __device__ void operator()(int item) const {
    const Lanes lanes(kLanes);
    const auto tables_of_token = static_cast<int>(sizes.size());
    const int table = min(item, rows - 1) % tables_of_token;
    const int token = min(item, rows - 1) / tables_of_token;
    const int oldest =
        min((table / static_cast<int>(sizes.shape[1])) + 1, token % static_cast<int>(tokens.shape[1]));
    Index hash = 0;
    for (int back = 0; back <= oldest; ++back) hash ^= tokens[token - back] * multipliers[back];
    const Index start = (table * tables.strides[1]) + (hash % sizes[table] * tables.shape[3]);
    const int first_row = item - lanes.lane;
    const int count = min(kLanes, rows - first_row) * (static_cast<int>(tables.shape[3]) / Width);
    for (int first = 0; first < count; first += kAhead * kLanes) {
      const auto pack = [&](int turn) { return first + (turn * kLanes) + lanes.lane; };
      const auto held = pack_of<kAhead>([&](int turn) {
        const int own = min(pack(turn), count - 1);
        return fetch<Width>(tables.data + lanes.from(start, packs.quotient(own)) +
                            (packs.remainder(own) * Width));
      });
#pragma unroll
      for (int turn = 0; turn < kAhead; ++turn) {
        if (pack(turn) < count)
          store(embeddings + (first_row * tables.shape[3]) + (pack(turn) * Width), held[turn]);
      }
    }
  }
};

template <int Width>
void embed(const Call& call) {
  const auto tables = call.input<Bfloat16, 4>(0);
  const auto tokens = call.input<int, 2>(1);
  const auto sizes = call.input<int, 2>(3);
  const Index rows = tokens.size() * sizes.size();
  for_items(
      call, nearlight::round_up(rows, kLanes),
      Embed<Width>{tables, tokens, call.input<Index, 1>(2).data, sizes, call.output<Bfloat16, 5>(0).data,
                   count_as_int(rows), Divisor(tables.shape[3] / Width)});
}

void solve(Call& call) {
  if (call.input<Bfloat16, 4>(0).shape[3] % 8 == 0) {
    embed<8>(call);
  } else {
    embed<1>(call);
  }
}

}  // namespace

NEARLIGHT_ENTRY(solve)
