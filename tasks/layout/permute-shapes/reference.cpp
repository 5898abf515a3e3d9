#include "kit/loops.hpp"

using namespace nearlight::kit;

template <int Bytes>
struct alignas(Bytes) Element {
  std::uint8_t bytes[Bytes];
};

template <int Bytes>
static void reverse_axes(Call& call) {
  const auto x = call.input<std::uint8_t, 5>(0);
  const auto y = call.output<std::uint8_t, 5>(0);
  const auto base = static_cast<unsigned>(call.scalar<std::int64_t>(1));
  for_each(
      call, Shape{y.shape[0], y.shape[1], y.shape[2], y.shape[3]},
      NEARLIGHT_LAMBDA(Index b, Index l, Index m, Index f) {
        auto digits = static_cast<unsigned>(m);
        Index reversed = 0;
        for (Index place = 1; place < x.shape[2]; place *= base, digits /= base)
          reversed = (reversed * base) + (digits % base);
        reinterpret_cast<Element<Bytes>&>(y(b, l, m, f, 0)) =
            reinterpret_cast<Element<Bytes>&>(x(b, f, reversed, l, 0));
      });
}

static void reverse(Call& call) {
  const auto x = call.input<std::uint8_t, 5>(0);
  const auto base = call.scalar<std::int64_t>(1);
  Index rest = x.shape[2];
  while (base > 1 && rest > 1 && rest % base == 0) rest /= base;
  if (rest != 1 || x.shape[2] > INT32_MAX) throw Failure("M must be a power of middle_extent, under 2^31");
  switch (x.shape[4]) {
    case 1:
      return reverse_axes<1>(call);
    case 2:
      return reverse_axes<2>(call);
    case 4:
      return reverse_axes<4>(call);
    case 8:
      return reverse_axes<8>(call);
    case 16:
      return reverse_axes<16>(call);
    default:
      throw Failure("E must be 1, 2, 4, 8 or 16");
  }
}

NEARLIGHT_EXPORT_LOOPS(reverse)
