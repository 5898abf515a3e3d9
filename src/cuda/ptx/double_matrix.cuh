// The warp-wide 16×8×4 product in float64. With g = lane / 4 and q = lane % 4, a lane holds
//   a: (g, q) (g + 8, q) as (row, depth);   b: (q, g) as (depth, column);
//   sum: (g, 2q) (g, 2q + 1) (g + 8, 2q) (g + 8, 2q + 1)
#pragma once

namespace nearlight::ptx {

/// sum += a·b, for the upper eight rows alone.
__device__ inline void multiply_add(double (&sum)[2], double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sum[0]), "+d"(sum[1])
               : "d"(a), "d"(b));
}

/// sum += a·b.
__device__ inline void multiply_add(double (&sum)[4], double a_upper, double a_lower, double b) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a_upper), "d"(a_lower), "d"(b));
#else
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};\n"
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(a_upper), "d"(a_lower), "d"(b));
#endif
}

}  // namespace nearlight::ptx
