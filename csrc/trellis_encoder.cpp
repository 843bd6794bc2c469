// From rows of floats to trellis rows and their scales. Threads share out the rows.
#include <algorithm>
#include <cmath>

#include "operators.h"
#include "trellis_code.h"

namespace hotcold {
namespace {

constexpr int kTaskValues = 1 << 13;  // about 60 microseconds
constexpr float kWider = 1.19f;       // from one scale that is tried to the next

// In 32 parts, so that the loop vectorizes. `count` is a multiple of that.
template <class Term>
double sum_of(int count, const Term& term) {
    float parts[32] = {};
    for (int i = 0; i < count; i += 32)
        for (int j = 0; j < 32; ++j) parts[j] += term(i + j);
    double sum = 0;
    for (const float part : parts) sum += part;
    return sum;
}

// The step between levels, for values whose largest is 1. It is a Gaussian's, unless a wider one
// loses less: a huge weight makes all of its Hadamard block large, and the levels would clip that.
float choose_step(const float* x, int columns, double squares, int bits) {
    const TrellisCode& code = trellis_code(bits);
    // The squared error of a value in range, over the step's square: 1.5 times Shannon's bound.
    const double rounding = 1.5 / (1 << 2 * bits) / (code.step * code.step);
    const auto error = [&](float step) {
        const float top = step * float(code.centre);
        return rounding * step * step * columns + sum_of(columns, [&](int c) {
                   const float over = std::max(std::abs(x[c]) - top, 0.0f);
                   return over * over;
               });
    };
    float step = code.step * float(std::sqrt(squares / columns));
    for (double now = error(step), next; (next = error(step * kWider)) < now; now = next)
        step *= kWider;
    return step;
}

struct Room {
    float* scaled;
    int16_t* values;
    uint8_t *codes, *search;
};

// Returns the row's scale.
float encode_row(const Kernels& kernels, const float* source, int columns, int bits,
                 const Room& room, uint8_t* row, size_t row_bytes) {
    float peak = 0;
    for (int c = 0; c < columns; c += 1024) {
        float peaks[1024 / kGroup];
        const int size = std::min(1024, columns - c);
        std::copy_n(source + c, size, room.scaled + c);
        kernels.peaks(room.scaled + c, nullptr, size, peaks);
        for (int g = 0; g < size / kGroup; ++g)
            if (!(peaks[g] <= peak) && !std::isnan(peak)) peak = peaks[g];
    }
    if (!std::isnormal(peak)) {  // zeros stay zeros, and what is not finite passes on
        std::fill_n(row, row_bytes, 0);
        return std::isfinite(peak) ? 0 : NAN;
    }
    float* x = room.scaled;
    for (int c = 0; c < columns; ++c) x[c] /= peak;  // so that no square overflows
    const float middle = float(trellis_code(bits).centre) - 0.5f,
                parts = float(parts_of_level(bits));
    const double squares = sum_of(columns, [&](int c) { return x[c] * x[c]; });
    const float inverse = 1 / choose_step(x, columns, squares, bits);
    for (int c = 0; c < columns; ++c)
        room.values[c] =
            int16_t(std::min(std::max(x[c] * inverse + middle, 0.0f), 2 * middle) * parts + 0.5f);
    kernels.trellis.encode(bits, room.values, columns, room.search, row, row_bytes);

    kernels.trellis.decode(bits, row, row_bytes, 0, columns, room.codes);
    const auto level = [&](int c) { return float(room.codes[c]) - middle; };
    // The row keeps its length. A least-squares scale would shorten every row a little, and that
    // adds up through experts and layers, where the rest of the error does not.
    const double levels = sum_of(columns, [&](int c) { return level(c) * level(c); });
    return peak * float(std::sqrt(squares / levels));
}

}  // namespace

void encode_trellis(Cpu& cpu, int bits, const float* values, int count, int columns, uint8_t* rows,
                    float* scales) {
    const size_t threads = cpu.pool.threads(), row_bytes = plane_bytes(columns, bits);
    const size_t search = size_t(kSearchBytes) * columns,
                 bytes = search + round_up(columns, kBlock);
    float* scaled = cpu.inputs.get(threads * columns);
    Scratch<int16_t> own;
    int16_t* rounded = own.get(threads * columns);
    uint8_t* spare = cpu.nibbles.get(threads * bytes);
    const int step = ceil_div(kTaskValues, columns);
    cpu.pool.run(ceil_div(count, step), [&](int task, int thread) {
        const size_t at = size_t(thread) * columns;
        const Room room = {scaled + at, rounded + at, spare + thread * bytes + search,
                           spare + thread * bytes};
        for (int r = task * step; r < std::min(count, (task + 1) * step); ++r)
            scales[r] = encode_row(cpu.kernels, values + size_t(r) * columns, columns, bits, room,
                                   rows + r * row_bytes, row_bytes);
    });
}

}  // namespace hotcold
