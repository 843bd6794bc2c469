// Any processor: what trellis_decode.h needs.
#pragma once

#include <cstdint>
#include <cstring>

namespace hotcold {
namespace {

typedef uint8_t RowBytes __attribute__((vector_size(16)));

// Without a shuffle this is a loop, and unrolling every use would only make the code huge.
__attribute__((noinline)) RowBytes look_up(const uint8_t* table, RowBytes indices) {
    uint8_t bytes[sizeof indices];
    memcpy(bytes, &indices, sizeof bytes);
    for (uint8_t& byte : bytes) byte = table[byte];
    memcpy(&indices, bytes, sizeof bytes);
    return indices;
}

}  // namespace
}  // namespace hotcold
