// For solutions that call Nearlight's library: a call's tensors as its views.
#pragma once

#include "kit/call.hpp"
#include "nearlight/movement.hpp"
#include "nearlight/permute.hpp"

#pragma GCC visibility push(default)
namespace nearlight::kit {

TensorView input_view(const Call& call, int number);
TensorView output_view(const Call& call, int number);

/// The same row-major memory in another shape.
TensorView reshaped(const TensorView& tensor, const Dims& shape);

/// The part that is `extent` long on `axis`, from `first` on.
TensorView narrowed(TensorView tensor, std::size_t axis, Index first, Index extent);

/// Scratch memory for the library's report of bad indices. A task promises good ones, so nobody reads it.
TensorView unread_fault(Call& call);

inline StreamView stream_of(const Call& call) { return {call.context().stream}; }

}  // namespace nearlight::kit
#pragma GCC visibility pop
