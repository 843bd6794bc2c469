// From a trellis row's bytes to its codes. Every byte lane decodes a stream of its own.
//
// The instruction set's own header comes first. It supplies `RowBytes`, a vector of up to 32 bytes,
// and `look_up(table, indices)` for that and any other vector that it decodes.
#pragma once

#include <cstring>

#include "isa/unroll.h"
#include "trellis_code.h"

namespace hotcold {
namespace {

constexpr int kRowParts = kStreams / sizeof(RowBytes);  // vectors in a run

inline RowBytes load_row_bytes(const void* p) {
    RowBytes bytes;
    memcpy(&bytes, p, sizeof bytes);
    return bytes;
}

// Moves each byte's bits down by `Down`, or up, and keeps those in `Mask`. x86 shifts no bytes, but
// the mask removes what a wider shift brings in from a neighbour.
template <int Down, int Mask, class Bytes>
inline Bytes field(Bytes x) {
    typedef uint16_t Words __attribute__((vector_size(sizeof(Bytes))));
    if constexpr (Down > 0) x = Bytes(Words(x) >> Down);
    if constexpr (Down < 0) x = Bytes(Words(x) << -Down);
    return x & uint8_t(Mask);
}

// One block of one vector of streams. Steps come in order, and each loads the runs that it is the
// first to need, which leaves the most registers free.
template <int Bits, class Bytes>
class Decoder {
public:
    // load(k) gives run k of the block. Run `Bits` is the next block's first.
    template <int Step, class Load>
    __attribute__((always_inline)) Bytes codes(const Load& load) {
        each_of<Bits + 1>([&](auto run) __attribute__((always_inline)) {
            if constexpr (first_use(run) == Step) runs_[run] = load(run);
        });
        constexpr const uint8_t (*tables)[16] = trellis_code(Bits).tables + table_of(Bits, Step);
        return look_up(tables[0], window<first_window(Bits, Step)>()) +
               look_up(tables[1], window<second_window(Bits, Step)>());
    }

private:
    static constexpr bool reads(int start, int run) {
        return start / 8 == run || (start % 8 > 4 && run_after(Bits, start / 8) == run);
    }

    static constexpr int first_use(int run) {
        int step = 0;
        while (!reads(first_window(Bits, step), run) && !reads(second_window(Bits, step), run))
            ++step;
        return step;
    }

    // The compiler works out only once what two steps share.
    template <int Start>
    __attribute__((always_inline)) Bytes window() const {
        constexpr int kShift = Start % 8;
        const Bytes run = runs_[Start / 8];
        if constexpr (kShift <= 4) {
            return field<kShift, 15>(run);
        } else if constexpr (Bits == 5) {  // three windows lie in the same two half bytes
            return field<kShift - 4, 15>(field<4, 15>(run) | field<-4, 0xF0>(runs_[Bits]));
        } else {
            constexpr int kOwn = 0xFF >> kShift;
            return field<kShift, kOwn>(run) | field<kShift - 8, 15 - kOwn>(runs_[Start / 8 + 1]);
        }
    }

    Bytes runs_[Bits + 1];
};

// Where the runs of a block lie in a row. After its last run, a row starts again.
struct Block {
    size_t start, row_bytes;
    int steps;  // even

    size_t run(int k) const {
        const size_t at = start + kStreams * k;
        return k == 0 || at < row_bytes ? at : 0;
    }

    // Calls body(Size<step>).
    template <class Body>
    __attribute__((always_inline)) void each_step(const Body& body) const {
        each_of<kBlockSteps / 2>([&](auto pair) __attribute__((always_inline)) {
            if (pair == 0 || 2 * pair < steps) body(Size<2 * pair>{}), body(Size<2 * pair + 1>{});
        });
    }
};

// Calls body(block, column) for each block of the columns from `first`, which starts one, to `end`.
template <int Bits, class Body>
__attribute__((always_inline)) inline void each_block(int first, int end, size_t row_bytes,
                                                      const Body& body) {
    for (size_t start = size_t(first) * Bits / 8; first < end; first += kBlock) {
        body(Block{start, row_bytes, (end - first) / kStreams}, first);
        start += kStreams * Bits;
    }
}

// Calls body(Size<bits>).
template <class Body>
inline void with_trellis(int bits, const Body& body) {
    each_of<4>([&](auto index) {
        if (bits == index + 2) body(Size<index + 2>{});
    });
}

template <int Bits>
void decode_row(const uint8_t* row, size_t row_bytes, int first, int end, uint8_t* codes) {
    each_block<Bits>(first, end, row_bytes, [&](auto block, int column) {
        for (int part = 0; part < kStreams; part += sizeof(RowBytes)) {
            Decoder<Bits, RowBytes> decoder;
            const auto load = [&](int k) { return load_row_bytes(row + block.run(k) + part); };
            block.each_step([&](auto step) __attribute__((always_inline)) {
                const RowBytes found = decoder.template codes<step>(load);
                memcpy(codes + column - first + kStreams * step + part, &found, sizeof found);
            });
        }
    });
}

inline void trellis_decode(int bits, const uint8_t* row, size_t row_bytes, int first, int end,
                           uint8_t* codes) {
    with_trellis(bits, [&](auto width) { decode_row<width>(row, row_bytes, first, end, codes); });
}

// The codes of row r of a plane of codes, for the columns of one Hadamard block, which lie within
// one of ours. `room` has kBlock bytes. Rows past the last meet zeros, so any row will do.
inline const uint8_t* codes_of(const Plane& plane, int r, int first, int columns, uint8_t* room) {
    const uint8_t* row = plane.codes + (r < plane.count ? r : 0) * plane.code_bytes;
    if (plane.trellis_bits == 0) return row + first;
    const int skipped = first % kBlock;
    trellis_decode(plane.trellis_bits, row, plane.code_bytes, first - skipped, first + columns,
                   room);
    return room + skipped;
}

}  // namespace
}  // namespace hotcold
