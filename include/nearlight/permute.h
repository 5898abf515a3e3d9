/* Copies between layouts, as permute.hpp describes them. The dtype may be any of whole bytes. They need no
 * workspace; `stream` is a cudaStream_t, which the CPU ignores, and `options` may be null. */
#ifndef NEARLIGHT_PERMUTE_H_
#define NEARLIGHT_PERMUTE_H_

#include "nearlight/nearlight.h"

#ifdef __cplusplus
extern "C" {
#endif

/* to[i] = from[i] at every index i. */
nearlight_status nearlight_strided_copy(const DLTensor* to, const DLTensor* from,
                                        const nearlight_options* options, void* stream);

/* The same, with axis order[i] of `from` as axis i of `to`. `order` has from->ndim entries. */
nearlight_status nearlight_permute(const DLTensor* to, const DLTensor* from, const int64_t* order,
                                   const nearlight_options* options, void* stream);

#ifdef __cplusplus
}
#endif

#endif /* NEARLIGHT_PERMUTE_H_ */
