// Prefix sums and stable counting, as plain loops in which a thread walks through a chunk.
#pragma once

#include "kit/loops.hpp"

namespace nearlight::kit {

/// Replaces each value with the sum of those before it.
inline void sum_earlier(Call& call, Array<Int32, 1> values) {
  constexpr Index kChunk = 32;
  const Index count = values.size();
  const auto starts = call.scratch<Int32>(ceil_div(count, kChunk));
  if (starts.size() > 1) {
    for_each(
        call, starts.shape, NEARLIGHT_LAMBDA(Index chunk) {
          Int32 sum = 0;
          for (Index at = chunk * kChunk; at < (chunk + 1) * kChunk && at < count; ++at) sum += values[at];
          starts[chunk] = sum;
        });
    sum_earlier(call, starts);
  }
  for_each(
      call, starts.shape, NEARLIGHT_LAMBDA(Index chunk) {
        Int32 sum = chunk == 0 ? 0 : starts[chunk];
        for (Index at = chunk * kChunk; at < (chunk + 1) * kChunk && at < count; ++at) {
          const Int32 value = values[at];
          values[at] = sum;
          sum += value;
        }
      });
}

/// places[i] = where item i stands after a stable sort by bucket_of(i). Returns each bucket's first place,
/// and behind those the number of items.
template <typename BucketOf>
Array<Int32, 1> rank_by_bucket(Call& call, Array<Int32, 1> places, Index buckets, BucketOf bucket_of) {
  constexpr Index kChunk = 512;
  const Index count = places.size();
  const Index chunks = ceil_div(count + 1, kChunk);
  const auto before = call.scratch<Int32>((buckets + 1) * chunks);
  for_each(call, before.shape, NEARLIGHT_LAMBDA(Index at) { before[at] = 0; });
  for_each(
      call, Shape{chunks}, NEARLIGHT_LAMBDA(Index chunk) {
        for (Index at = chunk * kChunk; at < (chunk + 1) * kChunk && at < count; ++at) {
          places[at] = before[(bucket_of(at) * chunks) + chunk]++;
        }
      });
  sum_earlier(call, before);
  for_each(
      call, places.shape,
      NEARLIGHT_LAMBDA(Index at) { places[at] += before[(bucket_of(at) * chunks) + (at / kChunk)]; });
  return {before.data, {buckets + 1}, {chunks}};
}

}  // namespace nearlight::kit
