// Rotary positions. Frequency j rotates elements j and j + pairs of a vector.
#pragma once

#include "rounded.h"

namespace hotcold {

// A position's cosines, then its sines.
inline void find_turns(int position, const float* frequencies, int pairs, float* turns) {
    for (int j = 0; j < pairs; ++j) {
        const float angle = float(position) * frequencies[j];
        turns[j] = rounded::cos(angle), turns[pairs + j] = rounded::sin(angle);
    }
}

// `rotated` must not be x.
inline void rotate(const float* x, const float* turns, int pairs, float scale, float* rotated) {
    const float *cos = turns, *sin = turns + pairs;
    for (int j = 0; j < pairs; ++j) rotated[j] = (x[j] * cos[j] - x[pairs + j] * sin[j]) * scale;
    for (int j = 0; j < pairs; ++j)
        rotated[pairs + j] = (x[pairs + j] * cos[j] + x[j] * sin[j]) * scale;
}

}  // namespace hotcold
