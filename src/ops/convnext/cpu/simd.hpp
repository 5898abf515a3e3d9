#pragma once

// Compiles a function once for each vector width; the loader picks the widest that the processor has.
#if !defined(__x86_64__)
#define NEARLIGHT_VECTORISED
#elif defined(__clang__) || __GNUC__ < 12
#define NEARLIGHT_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define NEARLIGHT_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif

// A helper takes its caller's vector width only if it is inlined.
#define NEARLIGHT_INLINE __attribute__((always_inline)) inline
