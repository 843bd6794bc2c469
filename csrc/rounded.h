// Functions of floats that give the same bits on every system. Each C library's own differ in the
// last bit, which is enough to flip a threshold or a rounded input, and then the text. Their
// functions of doubles differ too, but almost never by enough to round to another float.
#pragma once

#include <cmath>

namespace hotcold::rounded {

inline float exp(float x) { return float(std::exp(double(x))); }
inline float log1p(float x) { return float(std::log1p(double(x))); }
inline float cos(float x) { return float(std::cos(double(x))); }
inline float sin(float x) { return float(std::sin(double(x))); }

}  // namespace hotcold::rounded
