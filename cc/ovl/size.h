// Arithmetic on dimensions, for shape functions and launches.
#ifndef OVL_SIZE_H_
#define OVL_SIZE_H_

#include "ovl/abi.h"

namespace ovl {
namespace {

// An integer that remembers having overflowed, or depending on a size that is not known yet.
class Size {
 public:
  Size(int64_t value) : value_(value), state_(kKnown) {}  // NOLINT: mixes with literals.

  static Size given(int64_t size) { return size == kOvlUnknownSize ? Size(0, kUnknown) : size; }
  static Size overflow() { return Size(0, kOverflow); }

  bool is_known() const { return state_ == kKnown; }
  bool has_overflowed() const { return state_ == kOverflow; }
  int64_t value() const { return value_; }

  // `function` stores its result and returns whether it overflowed.
  template <class Function>
  static Size combine(Size a, Size b, Function function) {
    if (!a.is_known() || !b.is_known()) return Size(0, a.state_ > b.state_ ? a.state_ : b.state_);
    int64_t result;
    return function(a.value_, b.value_, &result) ? overflow() : result;
  }

 private:
  enum State { kKnown, kUnknown, kOverflow };
  Size(int64_t value, State state) : value_(value), state_(state) {}

  int64_t value_;
  State state_;
};

#define OVL_SIZE_FUNCTION(name, overflows)                                          \
  inline Size name(Size left, Size right) {                                         \
    return Size::combine(left, right,                                               \
                         [](int64_t a, int64_t b, int64_t* out) { return overflows; }); \
  }
OVL_SIZE_FUNCTION(operator+, __builtin_add_overflow(a, b, out))
OVL_SIZE_FUNCTION(operator-, __builtin_sub_overflow(a, b, out))
OVL_SIZE_FUNCTION(operator*, __builtin_mul_overflow(a, b, out))
inline Size operator-(Size size) { return 0 - size; }

namespace size {
OVL_SIZE_FUNCTION(floor_divide, b <= 0 || (*out = a / b - (a % b < 0), false))
OVL_SIZE_FUNCTION(minimum, (*out = a < b ? a : b, false))
OVL_SIZE_FUNCTION(maximum, (*out = a > b ? a : b, false))
}  // namespace size
#undef OVL_SIZE_FUNCTION

inline bool report(OvlFailure* failure, int32_t site, int64_t first = 0, int64_t second = 0) {
  *failure = {site, first, second};
  return false;
}

inline bool require(bool holds, Size a, Size b, int32_t site, OvlFailure* failure) {
  if (a.has_overflowed() || b.has_overflowed()) return report(failure, kOvlSizeOverflow);
  return holds || !a.is_known() || !b.is_known() || report(failure, site, a.value(), b.value());
}

inline bool require_equal(Size a, Size b, int32_t site, OvlFailure* failure) {
  return require(a.value() == b.value(), a, b, site, failure);
}

inline bool require_at_least(Size a, Size b, int32_t site, OvlFailure* failure) {
  return require(a.value() >= b.value(), a, b, site, failure);
}

template <int Rank>
bool set_shape(int64_t* shape, const Size (&sizes)[Rank], OvlFailure* failure) {
  for (int axis = 0; axis < Rank; ++axis) {
    const Size size = sizes[axis];
    if (size.has_overflowed() || size.value() < 0) return report(failure, kOvlSizeOverflow);
    shape[axis] = size.is_known() ? size.value() : int64_t{kOvlUnknownSize};
  }
  return true;
}

template <int Count>
bool nonnegative(const Size (&sizes)[Count]) {
  for (const Size& size : sizes) {
    if (!size.is_known() || size.value() < 0) return false;
  }
  return true;
}

}  // namespace
}  // namespace ovl

#endif  // OVL_SIZE_H_
