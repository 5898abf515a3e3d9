// The segment skeleton: a few lanes for each ragged run. Run s is from offsets[s] up to offsets[s + 1].
#pragma once

#include "kit/gpu/map.cuh"
#include "kit/gpu/place.cuh"
#include "kit/gpu/team.cuh"

namespace nearlight::kit {

/// The first of `count` places at which `is_past` holds, as it does at all later ones; or else `count`.
template <typename IsPast>
__device__ int first_where(int count, IsPast is_past) {
  int low = 0;
  while (low < count) {
    const int middle = low + ((count - low) / 2);
    if (is_past(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

struct Segment {
  int index;
  int begin;
  int end;
  Lanes lanes;

  /// `body(place)` for this lane's places.
  template <typename Body>
  __device__ void each(Body body) const {
    for (int place = begin + lanes.lane; place < end; place += lanes.size) body(place);
  }
};

namespace detail {

template <typename Body>
struct AtSegments {
  const int* offsets;
  int lanes;
  Body body;

  __device__ void operator()(int item) const {
    const int index = item >> (__ffs(lanes) - 1);
    body(Segment{index, offsets[index], offsets[index + 1], Lanes(lanes)});
  }
};

// A warp copies up to 2 KiB of a row, with all its loads in flight.
template <typename Route>
struct CopyRows {
  static constexpr int kTurns = 4;
  static constexpr int kColumns = kTurns * kLanes * 8;

  Divisor pieces;
  int columns;
  Route route;

  __device__ void operator()(int item) const {
    const auto ends = route(pieces.quotient(item / kLanes));
    const int first = (pieces.remainder(item / kLanes) * kColumns) + (item % kLanes * 8);
    const auto place = [&](int turn) { return Place<8>{first + (turn * kLanes * 8), 0, columns}; };
    const auto packs = pack_of<kTurns>([&](int turn) {
      return ends.from != nullptr && place(turn).has(0) ? place(turn).fetch(ends.from)
                                                        : Stored<Bfloat16, 8>{};
    });
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (place(turn).has(0)) place(turn).store(ends.to, packs[turn]);
    }
  }
};

}  // namespace detail

/// `body(segment)` in each of its lanes. The runs hold `total` places, and their mean length sets the lanes.
template <typename Body>
void for_segments(const Call& call, Array<int, 1> offsets, Index total, Body body) {
  const Index count = offsets.size() - 1;
  if (count <= 0) return;
  const int lanes = clamped(power_of_two_from(total / count / 2), 4, kLanes);
  for_items(call, count * lanes, detail::AtSegments<Body>{offsets.data, lanes, body});
}

struct RowCopy {
  Bfloat16* to;
  const Bfloat16* from;  // null for zeros
};

/// Copies the rows that `route(number)` names with a `RowCopy`.
template <typename Route>
void copy_rows(const Call& call, Index rows, int columns, Route route) {
  const int pieces = ceil_div(columns > 0 ? columns : 1, detail::CopyRows<Route>::kColumns);
  for_items(call, rows * pieces * kLanes, detail::CopyRows<Route>{Divisor(pieces), columns, route});
}

}  // namespace nearlight::kit
