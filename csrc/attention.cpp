// Rotary positions, the KV cache's layout, and the division of attention among threads.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "operators.h"

namespace hotcold {

constexpr int kShortContext = 256;  // positions, at which claiming a task costs as much as a head

void attention(Cpu& cpu, const Heads& heads, const float* qkv, int tokens, int start,
               const Cache& cache, float* out) {
    const int size = heads.size, half = size / 2, shared = heads.queries / heads.keys;
    const Kernels& kernels = cpu.kernels;
    const size_t block = kPage * cache.head_bytes(size), page_stride = 2 * heads.keys * block;
    const size_t width = size_t(heads.queries) * size,
                 qkv_width = width + size_t(2) * heads.keys * size;
    const size_t per_thread =
        size_t(kQueries) * (round_up(start + tokens, kPage) + round_up(size, kPage));
    float* queries = cpu.inputs.get(tokens * (width + size));
    float* scratch = cpu.partial.get(cpu.pool.threads() * per_thread);

    float* turns = queries + tokens * width;  // (tokens, size): cosines, then sines
    cpu.pool.run(tokens, [&](int t, int) {
        for (int j = 0; j < half; ++j) {
            const float angle = float(start + t) * heads.frequencies[j];
            turns[size_t(t) * size + j] = std::cos(angle);
            turns[size_t(t) * size + half + j] = std::sin(angle);
        }
    });
    const auto rotate = [&](int t, const float* x, float scale, float* rotated) {
        const float *cos = turns + size_t(t) * size, *sin = cos + half;
        for (int j = 0; j < half; ++j) rotated[j] = (x[j] * cos[j] - x[half + j] * sin[j]) * scale;
        for (int j = 0; j < half; ++j)
            rotated[half + j] = (x[half + j] * cos[j] + x[j] * sin[j]) * scale;
    };
    const float query_scale = 1.0f / std::sqrt(float(size));
    // Writes x, which it overwrites, to a block: its cells from `first` on, `stride` apart.
    const auto write = [&](float* x, uint8_t* to, int slot, int first, int stride) {
        if (!cache.bytes)
            return kernels.store_halves(x, size, reinterpret_cast<uint16_t*>(to) + first, stride);
        kernels.mix_head(x, size);
        const float scale =
            kernels.store_bytes(x, size, reinterpret_cast<int8_t*>(to) + first, stride);
        std::memcpy(to + kPage * size + slot * sizeof scale, &scale, sizeof scale);
    };
    // A thread fills whole heads, since neighbouring positions of a key share cache lines.
    const auto store = [&](int head, int thread) {
        float* x = scratch + thread * per_thread;
        for (int t = 0; t < tokens; ++t) {
            const float* input = qkv + t * qkv_width;
            const int slot = (start + t) % kPage;
            uint8_t* keys = cache.data + (start + t) / kPage * page_stride + 2 * head * block;
            for (size_t q = size_t(head) * shared; q < size_t(head + 1) * shared; ++q) {
                float* query = queries + t * width + q * size;
                rotate(t, input + q * size, query_scale, query);
                if (cache.bytes) kernels.mix_head(query, size);  // as the keys, so scores stay
            }
            rotate(t, input + width + size_t(head) * size, 1.0f, x);
            write(x, keys, slot, slot, kPage);
            std::copy_n(input + width + size_t(heads.keys + head) * size, size, x);
            write(x, keys + block, slot, slot * size, 1);
        }
    };

    // As few passes over a head's cache as leave no thread idle.
    const int per_head = tokens * shared;
    const int tiles =
        std::max(ceil_div(per_head, kQueries), std::min(per_head, cpu.pool.threads() / heads.keys));
    const auto first_of = [&](int tile) { return int(int64_t(tile) * per_head / tiles); };
    const auto attend = [&](int head, int tile, int thread) {
        Queries batch = {};
        batch.cap = heads.cap;
        for (int i = first_of(tile); i < first_of(tile + 1); ++i, ++batch.count) {
            const size_t at = i / shared * width + size_t(head * shared + i % shared) * size;
            batch.vectors[batch.count] = queries + at;
            batch.lengths[batch.count] = start + i / shared + 1;
            batch.firsts[batch.count] = std::max(0, batch.lengths[batch.count] - heads.window);
            batch.outputs[batch.count] = out + at;
        }
        const uint8_t* keys = cache.data + 2 * head * block;
        const AttendKernel kernel = cache.bytes ? kernels.attend_bytes : kernels.attend_halves;
        kernel(batch, {keys, keys + block, page_stride}, size, scratch + thread * per_thread);
        for (int q = 0; cache.bytes && q < batch.count; ++q)
            kernels.mix_head(batch.outputs[q], size);
    };
    if (tiles == 1) {  // then what a thread stores stays in its own core's cache
        const int step = ceil_div(heads.keys, (start < kShortContext ? 1 : 4) * cpu.pool.threads());
        cpu.pool.run(ceil_div(heads.keys, step), [&](int task, int thread) {
            for (int head = task * step; head < std::min((task + 1) * step, heads.keys); ++head)
                store(head, thread), attend(head, 0, thread);
        });
    } else {
        cpu.pool.run(heads.keys, store);
        cpu.pool.run(heads.keys * tiles,
                     [&](int task, int thread) { attend(task / tiles, task % tiles, thread); });
    }
    int64_t seen = 0;
    for (int t = 0; t < tokens; ++t) seen += std::min(start + t + 1, heads.window);
    cpu.bytes_read += seen * heads.keys * 2 * int64_t(cache.head_bytes(size));
}

}  // namespace hotcold
