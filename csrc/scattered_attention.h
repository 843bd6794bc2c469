// Attention over a cache that keeps each position's vectors in one piece. Any positions can then be
// read without their neighbours, and one vector can be both a key and a value.
#pragma once

#include "operators.h"

namespace hotcold {

constexpr int kSegment = 128;  // positions whose softmax is taken together

// One of a position's vectors.
struct Piece {
    size_t offset;  // in bytes
    int size;
};

// The queries of one token that share their keys and values.
struct Reader {
    const uint8_t* first;  // where position 0 lies
    bool bytes;            // as in Cache
    size_t page_stride, position_stride;
    Piece keys[2];  // a key is these, end to end; the second may be empty
    Piece value;
    const int* chosen;  // the positions that it sees, or null for the first `count`
    int count;
    const float* queries;  // (heads, key size): rotated and scaled, and for `bytes` transformed
    float* out;            // (heads, value size)
};

// All readers have so many heads, and pieces of the same sizes.
void attend_scattered(Cpu& cpu, const std::vector<Reader>& readers, int heads);

// Writes x, which it overwrites, as one piece of a cache.
void store_piece(const Kernels& kernels, bool bytes, float* x, int size, uint8_t* to);

}  // namespace hotcold
