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

// Not constant, so that it is read from memory. GCC would build it anew in a register for each use.
template <int Mask, class Bytes>
__attribute__((used)) Bytes rare_mask = Bytes{} + uint8_t(Mask);

// Moves each byte's bits down by `Down`, or up, and keeps those in `Mask`. x86 shifts no bytes, but
// the mask removes what a wider shift brings in from a neighbour.
template <int Down, int Mask, class Bytes>
inline Bytes field(Bytes x) {
    typedef uint16_t Words __attribute__((vector_size(sizeof(Bytes))));
    if constexpr (Down > 0) x = Bytes(Words(x) >> Down);
    if constexpr (Down < 0) x = Bytes(Words(x) << -Down);
    if constexpr (Mask == 15) return x & 15;
    return x & rare_mask<Mask, Bytes>;
}

// For bytes of seven bits: moves them down by one, and gives the low four as `look_up` wants them.
// An instruction set may have faster overloads. `ones` has all seven bits set.
template <class Bytes>
inline Bytes slide(Bytes seven, Bytes) {
    return seven >> 1;
}
template <class Bytes>
inline Bytes as_index(Bytes seven) {
    return seven & 15;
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
        return look_up(tables[0], first_index<Step>()) +
               look_up(tables[1], window<second_window(Bits, Step)>());
    }

private:
    static constexpr bool reads(int start, int run) {
        const bool goes_on = Bits == 5 && start < 8 ? start >= 4 : start % 8 > 4;
        return start / 8 == run || (goes_on && run_after(Bits, start / 8) == run);
    }

    static constexpr int first_use(int run) {
        int step = 0;
        while (!reads(first_window(Bits, step), run) && !reads(second_window(Bits, step), run))
            ++step;
        return step;
    }

    // At 5 bits the first window moves by one bit a step, so seven bits hold four of them.
    template <int Step>
    __attribute__((always_inline)) Bytes first_index() {
        if constexpr (Bits != 5) return window<first_window(Bits, Step)>();
        if constexpr (Step == 0) seven_ = field<0, 127>(runs_[0]);
        if constexpr (Step == 4) seven_ = field<4, 15>(runs_[0]) | field<-4, 0x70>(runs_[Bits]);
        if constexpr (Step % 4 != 0) seven_ = slide(seven_, rare_mask<127, Bytes>);
        return as_index(seven_);
    }

    // The compiler works out only once what two steps share.
    template <int Start>
    __attribute__((always_inline)) Bytes window() const {
        constexpr int kShift = Start % 8;
        const Bytes run = runs_[Start / 8];
        if constexpr (kShift <= 4) {
            return field<kShift, 15>(run);
        } else {
            constexpr int kOwn = 0xFF >> kShift;
            return field<kShift, kOwn>(run) | field<kShift - 8, 15 - kOwn>(runs_[Start / 8 + 1]);
        }
    }

    Bytes runs_[Bits + 1], seven_;
};

// Calls body(rows, at, next, column) for each block of some rows, from column `first`, which starts
// one, to `end`. The block starts at byte `at`, and the run after it at `next`: after its last run
// a row starts again. A last block that is not whole is copied, and its further codes mean nothing.
template <int Bits, int Count, class Body>
__attribute__((always_inline)) inline void each_block(const uint8_t* const* stored,
                                                      size_t row_bytes, int first, int end,
                                                      const Body& body) {
    constexpr size_t kBytes = kStreams * Bits;
    const uint8_t* rows[Count];
    each_of<Count>([&](auto r) { rows[r] = stored[r]; });
    alignas(64) uint8_t copies[Count][kBytes + kStreams];
    for (size_t at = size_t(first) * Bits / 8; first < end; first += kBlock, at += kBytes) {
        size_t next = at + kBytes < row_bytes ? at + kBytes : 0;
        if (__builtin_expect(at + kBytes > row_bytes, 0)) {
            each_of<Count>([&](auto r) {
                for (size_t to = 0; to <= kBytes; to += kStreams)
                    memcpy(copies[r] + to, rows[r] + (at + to < row_bytes ? at + to : 0), kStreams);
                rows[r] = copies[r];
            });
            at = 0, next = kBytes;
        }
        body(rows, at, next, first);
    }
}

// Where run k of a block lies.
template <int Bits>
inline size_t run_at(size_t at, size_t next, int k) {
    return k < Bits ? at + kStreams * k : next;
}

// Calls body(Size<bits>).
template <class Body>
inline void with_trellis(int bits, const Body& body) {
    each_of<4>([&](auto index) {
        if (bits == index + 2) body(Size<index + 2>{});
    });
}

// `codes` has room for whole blocks.
template <int Bits>
void decode_row(const uint8_t* row, size_t row_bytes, int first, int end, uint8_t* codes) {
    each_block<Bits, 1>(
        &row, row_bytes, first, end, [&](auto rows, size_t at, size_t next, int column) {
            for (int part = 0; part < kStreams; part += sizeof(RowBytes)) {
                Decoder<Bits, RowBytes> decoder;
                const auto load = [&](int k) {
                    return load_row_bytes(rows[0] + run_at<Bits>(at, next, k) + part);
                };
                each_of<kBlockSteps>([&](auto step) __attribute__((always_inline)) {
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

// Row r of a plane of codes. Rows past the last meet zeros, so any row will do.
inline const uint8_t* coded_row(const Plane& plane, int r) {
    return plane.codes + (r < plane.count ? r : 0) * plane.code_bytes;
}

// Its codes for a patch's columns. `room` has kBlock bytes.
inline const uint8_t* codes_of(const Plane& plane, int r, const Patch& patch, uint8_t* room) {
    if (plane.trellis_bits == 0) return coded_row(plane, r) + patch.first;
    trellis_decode(plane.trellis_bits, coded_row(plane, r), plane.code_bytes, patch.first,
                   patch.first + patch.columns, room);
    return room;
}

}  // namespace
}  // namespace hotcold
