// A list of operators that one call runs. backends/recorder.py makes it from a model's parts.
#pragma once

#include <functional>

#include "operators.h"

namespace hotcold {

// Some columns of a matrix, (tokens, stride), that starts where one of the step's arrays does.
struct Place {
    int array, stride, first, size;

    bool whole() const { return size == stride; }
};

// Where one sequence lies among a step's tokens.
struct Sequence {
    Range rows;
    int start;  // the position of its first token
};

// What one recurrent operator does for one sequence. Its tokens stop at each of some snapshots.
struct Recurrence {
    struct Stop {
        int tokens;  // since the last one
        float* snapshot;
    };
    const float* before;  // null at the sequence's start
    std::vector<Stop> stops;
    float *inputs, *rates;  // unless they are null, these get copies, for a replay
};

// What the operators since the last one counted.
using Mark = std::pair<int64_t, int64_t>;  // weights skipped, and neurons ruled out

// One call's arguments, and how far it has come.
struct Step {
    Cpu& cpu;
    int tokens;
    const bool* sparse;  // (tokens)
    std::vector<float*> arrays;
    std::vector<Sequence> sequences;
    std::vector<int> wanted;  // the tokens that go on to the head
    // These two: for each operator with a state of that kind, one for each sequence.
    std::vector<Cache> caches;
    std::vector<Recurrence> recurrences;
    int64_t skipped_before = 0, ruled_out = 0;
    std::vector<Mark> marks = {};

    float* at(Place place, int token = 0) const {
        return arrays[place.array] + size_t(token) * place.stride + place.first;
    }
    Values values(Place place) const { return {at(place), place.stride}; }
    const Cache* caches_of(size_t attention) const { return &caches[attention * sequences.size()]; }

    // Calls body(token) for each, on all threads.
    template <class Body>
    void each_token(const Body& body) const {
        const Timed timed(cpu, Stage::vectors);
        cpu.pool.run(tokens, [&](int token, int) { body(token); });
    }
};

// What an attention needs of its cache, which is (pages, heads, blocks, cells).
struct CacheShape {
    size_t heads, blocks;
    size_t block_bytes[2];  // of float16, and of int8
};

// What a recurrent operator needs of its Recurrence, in floats.
struct RecurrentShape {
    size_t snapshot, inputs, rates;
};

struct Program {
    // The floats that an array needs for each token, and for each wanted one.
    struct Need {
        size_t all = 0, wanted = 0;
    };

    std::vector<std::function<void(Step&)>> operators;
    std::vector<Need> needs;  // by array
    std::vector<CacheShape> attentions;
    std::vector<RecurrentShape> recurrents;
    bool narrowed = false;  // whether the next operator meets only the wanted tokens
    bool sealed = false;    // once it has run, another thread may be reading it
};

}  // namespace hotcold
