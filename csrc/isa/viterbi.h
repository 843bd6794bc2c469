// Viterbi's algorithm: the bytes of a trellis row whose codes lie nearest to some values. Each lane
// of a vector searches one stream. All of it is in integers, so every table finds the same bytes.
#pragma once

#include <cstring>

#include "isa/trellis_decode.h"

namespace hotcold {
namespace {

typedef int16_t Values __attribute__((vector_size(sizeof(RowBytes))));
// An error in units of which a usual one has 8, above 4 bits that say which choice gave it. A
// move's errors and a state's total are each capped at kMostCost, so their sum fits.
typedef uint16_t Costs __attribute__((vector_size(sizeof(RowBytes))));
constexpr int kSearched = sizeof(Costs) / sizeof(uint16_t);  // streams at a time
constexpr uint16_t kMostCost = 0x7FF0, kErrorBits = 0xFFF0;

template <class Vector>
inline Vector least(Vector a, Vector b) {
    return b < a ? b : a;
}

// The square of a difference. Far out, where few lie, it grows only in proportion, and then stops.
template <int Share>  // of kMostCost
inline Costs error_of(Values difference) {
    constexpr uint16_t kKnee = Share == 1 ? 96 : 64;
    const Costs distance = Costs(difference < 0 ? -difference : difference);
    return least(distance, Costs{} + kKnee) *
               least(distance, Costs{} + uint16_t(kMostCost / Share / kKnee)) &
           kErrorBits;
}

// A state is the bits that earlier windows have fixed of the next one. A move goes from one state
// to the next, and fixes one code, or two at 2 bits.
template <int Bits>
class Viterbi {
public:
    // The search across the seam may take twice the moves. So `choices` has room for 32 a move, and
    // `states` for five bytes a value.
    Viterbi(const int16_t* values, int columns, Costs* choices, uint8_t* states)
        : values_(values),
          moves_(columns / kStreams / kCodes),
          choices_(choices),
          states_(states),
          nibbles_(states + size_t(2 * moves_ + 1) * kStreams) {}

    void encode(uint8_t* row, size_t row_bytes) {
        const int runs = int(row_bytes / kStreams),
                  length = 8 * (Bits == 5 ? (runs + 4) / 5 : runs);
        // The last state's bits that lie past the stream's end, and so are those of its start.
        const int wrapped = moves_ * kStride + kStateBits - length;
        for (int lane = 0; lane < kStreams; lane += kSearched)
            search(lane, wrapped > 0 ? wrapped : 0);
        pack(row, row_bytes);
    }

private:
    static constexpr const TrellisCode& kCode = trellis_code(Bits);
    static constexpr int kCodes = Bits == 2 ? 2 : 1;
    static constexpr int kStride = Bits == 5 ? 1 : Bits == 3 ? 3 : 4;  // bits of a move
    static constexpr int kStateBits = Bits == 5 ? 3 : 4, kStates = 1 << kStateBits;
    // Moves on either side of the seam that decide the state there. A stream of up to twice as many
    // is searched whole, twice round, which takes 4% off the error of a row of 512.
    static constexpr int kSeam = 8;

    static constexpr int16_t kUnit = parts_of_level(Bits);

    Values value(int index, int lane) const {
        Values x;
        memcpy(&x, values_ + size_t(index) * kStreams + lane, sizeof x);
        return x;
    }

    // For each state after a move, its least total, and in the low bits the state before.
    void chain(int index, int lane, const Costs* totals, Costs* __restrict choices) const {
        Costs errors[kCodes][2 * kCode.centre];
        for (int c = 0; c < kCodes; ++c) {
            Values x = value(index * kCodes + c, lane);
#pragma GCC unroll 4
            for (Costs& error : errors[c]) error = error_of<kCodes>(x), x -= kUnit;
        }
        // Half of the earlier states at a time, which then stay in registers.
        each_of<2>([&](auto half) __attribute__((always_inline)) {
            each_of<16>([&](auto to) __attribute__((always_inline)) {
                if (Bits == 3 && to % 2 != half) return;  // the two states share a bit
                Costs best = Bits != 3 && half ? choices[to] : ~Costs{};
                each_of<8>([&](auto low) __attribute__((always_inline)) {
                    constexpr int kFrom = 8 * half + low;
                    Costs total = totals[kFrom];
                    each_of<kCodes>([&](auto c) __attribute__((always_inline)) {
                        total +=
                            errors[c][kCode.tables[2 * c][kFrom] + kCode.tables[2 * c + 1][to]];
                    });
                    best = least(best, total);
                });
                choices[to] = best;
            });
            asm volatile("" ::: "memory");
        });
    }

    // At 5 bits, for each first window, its total, and in the low bits the best second window. No
    // state holds that one, so it is simply the nearest. All but its outer entries are evenly
    // spaced.
    void nearest(int index, int lane, const Costs* totals, Costs* __restrict choices) const {
        constexpr const uint8_t* kEntries = kCode.tables[1];
        constexpr int16_t kLow = kEntries[0] * kUnit, kHigh = kEntries[15] * kUnit;
        constexpr int16_t kFirst = kEntries[1] * kUnit, kLast = kEntries[14] * kUnit;
        constexpr int16_t kGap = 4 * kUnit;
        static_assert(kLast == kFirst + 13 * kGap);
        for (int window = 0; window < 16; ++window) {
            const Values rest = value(index, lane) - int16_t(kCode.tables[0][window] * kUnit);
            const Values inner = least(rest > kFirst ? rest : kFirst, Values{} + kLast);
            const Costs steps = Costs(inner - int16_t(kFirst - kGap / 2)) / uint16_t(kGap);
            Costs best = error_of<1>(rest - kFirst - Values(steps) * kGap) + steps + 1;
            best = least(best, least(error_of<1>(rest - kLow), error_of<1>(rest - kHigh) + 15));
            choices[window] = best + (totals[window % kStates] & kErrorBits);
        }
    }

    // Updates each state's total, and leaves in `choices` what `backward` needs.
    __attribute__((noinline)) void move(int index, int lane, Costs* __restrict totals,
                                        Costs* __restrict choices) const {
        Costs best[kStates], lowest = ~Costs{};
        if constexpr (Bits == 5)
            nearest(index, lane, totals, choices);
        else
            chain(index, lane, totals, choices);
        for (int s = 0; s < kStates; ++s) {
            best[s] =
                (Bits == 5 ? least(choices[2 * s], choices[2 * s + 1]) : choices[s]) & kErrorBits;
            lowest = least(lowest, best[s]);
        }
        for (int s = 0; s < kStates; ++s)
            totals[s] = least(best[s] - lowest, Costs{} + kMostCost) | uint16_t(s);
    }

    // Takes `count` moves from `first` on, going round at the end.
    void forward(int first, int count, int lane, Costs* totals) const {
        for (int i = 0, index = first; i < count; ++i, index = index + 1 < moves_ ? index + 1 : 0)
            move(index, lane, totals, choices_ + size_t(i) * 16);
    }

    // Goes from the states after move `end - 1` back to those before move `first`.
    void backward(int first, int end, int lane, Costs last) const {
        for (int l = 0; l < kSearched; ++l) states_[end * kStreams + lane + l] = uint8_t(last[l]);
        for (int i = end - 1; i >= first; --i) {
            const auto* choices = reinterpret_cast<const uint16_t*>(choices_ + size_t(i) * 16);
            uint8_t *states = states_ + i * kStreams + lane,
                    *nibbles = nibbles_ + i * kStreams + lane;
#pragma GCC unroll 16
            for (int l = 0; l < kSearched; ++l, ++choices) {
                size_t to = states[kStreams + l];
                if (Bits == 5) {
                    to = 2 * to + (choices[(2 * to + 1) * kSearched] < choices[2 * to * kSearched]);
                    nibbles[l] = choices[to * kSearched] & 15;
                }
                states[l] = uint8_t(Bits == 5 ? to % kStates : choices[to * kSearched] & 15);
            }
        }
    }

    // Of the states whose high `wrapped` bits are `start`.
    static Costs cheapest(const Costs* totals, int wrapped, Costs start) {
        Costs best = ~Costs{};
        for (int s = 0; s < kStates; ++s)
            best = least(best, start == uint16_t(s >> (kStateBits - wrapped)) ? totals[s] : best);
        return best & 15;
    }

    // A stream bites its tail. A short search across the seam picks the state there, as in QTIP.
    void search(int lane, int wrapped) {
        Costs totals[kStates], start = {};
        for (int s = 0; s < kStates; ++s) totals[s] = Costs{} + uint16_t(s);
        if (wrapped) {
            const int reach = moves_ * kCodes <= 2 * kSeam ? moves_ : kSeam;
            forward(moves_ - reach, 2 * reach, lane, totals);
            backward(reach, 2 * reach, lane, cheapest(totals, 0, Costs{}));
            for (int l = 0; l < kSearched; ++l)
                start[l] = states_[reach * kStreams + lane + l] & ((1 << wrapped) - 1);
        }
        for (int s = 0; s < kStates; ++s)
            totals[s] = (Costs(start != uint16_t(s % (1 << wrapped))) & kMostCost) | uint16_t(s);
        forward(0, moves_, lane, totals);
        backward(0, moves_, lane, cheapest(totals, wrapped, start));
    }

    // Neighbouring states agree in the bits that they share, so each can simply be merged in.
    void pack(uint8_t* __restrict row, size_t row_bytes) const {
        const auto merge = [&](const uint8_t* __restrict fields, int run, int up, int down) {
            const size_t at = size_t(run) * kStreams;
            if (at >= row_bytes) return;  // the row's start has those bits
            for (int j = 0; j < kStreams; ++j) row[at + j] |= uint8_t(fields[j] << up >> down);
        };
        memset(row, 0, row_bytes);
        for (int i = 0; i <= moves_; ++i) {
            const int bit = i * kStride, run = bit / 8 * (Bits == 5 ? 5 : 1);
            const uint8_t* states = states_ + size_t(i) * kStreams;
            merge(states, run, bit % 8, 0);
            if (bit % 8 + kStateBits > 8) merge(states, run_after(Bits, run), 0, 8 - bit % 8);
            if (Bits == 5 && i < moves_)
                merge(nibbles_ + size_t(i) * kStreams, run + 1 + i % 8 / 2, i % 2 * 4, 0);
        }
    }

    const int16_t* const values_;
    const int moves_;
    Costs* const choices_;
    uint8_t *const states_, *const nibbles_;
};

void trellis_encode(int bits, const int16_t* values, int columns, void* room, uint8_t* row,
                    size_t row_bytes) {
    Costs* choices = static_cast<Costs*>(room);
    auto* states = reinterpret_cast<uint8_t*>(choices + size_t(2 * columns / kStreams) * 16);
    with_trellis(bits, [&](auto width) {
        Viterbi<width>(values, columns, choices, states).encode(row, row_bytes);
    });
}

}  // namespace
}  // namespace hotcold
