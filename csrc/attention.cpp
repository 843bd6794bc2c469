// Rotary positions, the KV cache's layout, and the division of attention among threads.
#include <algorithm>
#include <cmath>

#include "operators.h"

namespace hotcold {

void attention(Cpu& cpu, const Heads& heads, const float* qkv, int tokens, int start,
               uint16_t* cache, float* out) {
    const int size = heads.size, half = size / 2, shared = heads.queries / heads.keys;
    const size_t head_stride = size_t(2) * kPage * size, page_stride = heads.keys * head_stride;
    const size_t width = size_t(heads.queries) * size,
                 qkv_width = width + size_t(2) * heads.keys * size;
    const size_t per_thread =
        std::max<size_t>(size_t(kQueries) * round_up(start + tokens, kPage), 2 * size);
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
    // A thread fills whole heads, since neighbouring positions of a key share cache lines.
    const auto store = [&](int head, int thread) {
        float* key = scratch + thread * per_thread;
        for (int t = 0; t < tokens; ++t) {
            const float* input = qkv + t * qkv_width;
            const int slot = (start + t) % kPage;
            uint16_t* page = cache + (start + t) / kPage * page_stride + head * head_stride;
            for (size_t q = size_t(head) * shared; q < size_t(head + 1) * shared; ++q)
                rotate(t, input + q * size, query_scale, queries + t * width + q * size);
            rotate(t, input + width + size_t(head) * size, 1.0f, key);
            cpu.kernels.store_halves(key, size, page + slot, kPage);
            const float* value = input + width + size_t(heads.keys + head) * size;
            cpu.kernels.store_halves(value, size, page + (kPage + slot) * size, 1);
        }
    };

    const int per_head = tokens * shared, tiles = ceil_div(per_head, kQueries);
    const auto attend = [&](int head, int tile, int thread) {
        Queries batch = {};
        batch.cap = heads.cap;
        for (int i = tile * kQueries; i < std::min((tile + 1) * kQueries, per_head);
             ++i, ++batch.count) {
            const size_t at = i / shared * width + size_t(head * shared + i % shared) * size;
            batch.vectors[batch.count] = queries + at;
            batch.lengths[batch.count] = start + i / shared + 1;
            batch.firsts[batch.count] = std::max(0, batch.lengths[batch.count] - heads.window);
            batch.outputs[batch.count] = out + at;
        }
        cpu.kernels.attend(batch, cache + head * head_stride, page_stride, size,
                           scratch + thread * per_thread);
    };
    cpu.pool.run(heads.keys, store);
    cpu.pool.run(heads.keys * tiles,
                 [&](int task, int thread) { attend(task / tiles, task % tiles, thread); });
    int64_t seen = 0;
    for (int t = 0; t < tokens; ++t) seen += std::min(start + t + 1, heads.window);
    cpu.bytes_read += seen * heads.keys * size * 2 * int(sizeof *cache);
}

}  // namespace hotcold
