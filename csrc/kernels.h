// The inner loops, as one table per instruction set. They run on one thread and check nothing.
//
// Files under isa/ are built with their own instruction set enabled. They must not call inline
// functions that other files share, the standard library's included: the linker keeps one copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hotcold {

constexpr int kGroup = 32;    // multipliers that share a scale; 32 * 127 * 8 fits an int16
constexpr int kBlock = 256;   // the largest Hadamard block, in columns
constexpr int kTile = 16384;  // the most columns in one sweep; long sweeps read fastest
constexpr int kSweeping = 4;  // tokens that share one sweep over trellis rows
constexpr int kSharing = 8;   // tokens that share the decoding of a trellis row in a dot product
constexpr int kPlanes = 4;    // the most that a matrix product unpacks at a time
constexpr int kSpan = 4;      // groups of trellis rows that share a scale, so a sweep can mix them
constexpr int kSearchBytes = 37;  // of scratch for each value that a trellis row encodes
constexpr int kPage = 32;         // positions in a page of the KV cache
constexpr int kQueries = 6;       // queries that share a pass over the KV cache

// One token's group of int8 multipliers.
struct Group {
    int8_t values[kGroup];
    int16_t scale;  // in the token's unit
    int16_t start;  // -8 * sum(values): a sum that starts here treats nibbles as -8 to 7
};

// Four rows of one group, to be summed in one sweep. Spare places repeat a row, times zero.
struct Pass {
    const uint8_t* rows[4];
    const uint8_t* thin[4];  // with `thin_bits`, each code is its nibble and then these bits
    int8_t values[4];
    int16_t start;
    int16_t scale;  // non-zero in a group's last pass, which widens the int16 sums
    uint8_t thin_bits;
    // In a group's first pass with thin bits, their number: the sums so far move up by as much.
    uint8_t shift;
    const uint8_t* scales;  // as in Plane
};

// Four trellis rows, for each of up to kSweeping tokens. Further tokens have zeros.
struct TrellisPass {
    const uint8_t* rows[4];
    int8_t values[kSweeping][4];
    size_t row_bytes;
    int bits;
    // Whether the int16 sums are then widened, from each token's start and times its scale.
    bool widens;
    int16_t starts[kSweeping], scales[kSweeping];
};

// A group's worth of rows: of nibbles, of thin bits, of both as one code, or of whole codes. An
// 8-bit group is two planes of nibbles, of weight 16 and 1.
struct Plane {
    const uint8_t* rows;  // either of these two may be null
    const uint8_t* thin;
    size_t thin_bytes;  // in a row
    int thin_bits;
    const uint8_t* codes;  // in place of both: trellis rows, or without `trellis_bits` plain bytes
    size_t code_bytes;     // in a row
    int trellis_bits;
    int centre;  // of the codes: the group's start is for one of 8
    int count;
    int group;
    int weight;
    // Q4_0: a float16 for each column. The group's sum is multiplied by it, over the matrix's
    // largest, and rounded. That keeps the total an integer, which no order of adding can change.
    // MXFP4: a byte for each column, the number of bits by which the group's sum moves down.
    const uint8_t* scales;
};

// Some memory: `count` runs of `bytes`, which start `stride` apart.
struct Runs {
    const uint8_t* first;
    size_t stride;
    int count, bytes;
};

// Up to kBlock columns of up to kPlanes planes, times some tokens.
struct Patch {
    const Plane* planes;
    int count;
    size_t row_bytes;  // of nibbles
    int first;         // column, which starts a block
    int columns;
    const Group* groups;  // (tokens, group_stride)
    size_t group_stride;
    int tokens;
    float inverse_top;
    int32_t* sums;  // (tokens, sums_stride), from the first of these columns on
    size_t sums_stride;
    const Runs* ahead = nullptr;  // what a later patch will read, to be prefetched meanwhile
    int ahead_count = 0;
};

// One token's input to `dot`.
struct Operand {
    const float* values;  // for f16 rows; the others use the rest
    const Group* groups;
    int32_t total;  // of value * scale
    float inverse_top;
};

// Four rows times one token. rows[4] to rows[7] are only prefetched.
using DotKernel = void (*)(const uint8_t* const* rows, int columns, const Operand& x, float* out);

enum class Activation { silu, gelu, gelu_tanh, relu, relu2, drelu, sigmoid, clamped_glu };

// Rows that are decoded to floats, 32 columns at a time.
struct FloatKernels {
    // out[c] += sum of x[r] * rows[r][c], in the order of r, for `columns` <= kTile columns.
    void (*axpy)(const uint8_t* rows, size_t row_bytes, int count, int columns, const float* x,
                 float* out);
    // The same bits for many tokens: x is (tokens, x_stride), out (tokens, columns <= kBlock).
    void (*matmul)(const uint8_t* rows, size_t row_bytes, int count, int columns, const float* x,
                   size_t x_stride, int tokens, float* out);
    DotKernel dot;
};

// Rows of nibbles. In each 32 bytes, byte j holds columns j (low) and j + 32 (high). Sums are
// exact, of value * scale * (nibble - 8), and lie in an order of the kernel's own within each 64.
// Thin bits go below the nibble, and the 8 moves up with it. Sweeps start at whole blocks.
struct NibbleKernels {
    // Adds to `sums` the `columns` <= kTile from byte `offset` on. passes[count] is only
    // prefetched.
    void (*axpy)(const Pass* passes, int count, size_t offset, int columns, float inverse_top,
                 int32_t* sums);
    void (*matmul)(const Patch& patch);  // adds to its sums
    // Puts sums in column order as floats.
    void (*to_floats)(const int32_t* sums, int columns, float* out);
    DotKernel dot;
};

// Trellis rows of `bits`. Sums are as those of nibbles, and lie in the same order. `first` and
// `end` are columns, of which the first starts a block.
struct TrellisKernels {
    // Adds to those columns of sums, (tokens, sums_stride), of which there are at most kTile. The
    // last pass widens. `room` is aligned to a cache line, and has kSweeping * kTile int16s.
    void (*axpy)(const TrellisPass* passes, int count, int first, int end, int tokens, void* room,
                 int32_t* sums, size_t sums_stride);
    // As a DotKernel, for up to kSharing tokens: out is (tokens, 4).
    void (*dot)(int bits, const uint8_t* const* rows, size_t row_bytes, int columns,
                const Operand* x, int tokens, float* out);
    // Gives a byte for each column. `codes` has room for whole blocks.
    void (*decode)(int bits, const uint8_t* row, size_t row_bytes, int first, int end,
                   uint8_t* codes);
    // Finds the row whose codes lie nearest to `values`, which count in `parts_of_level` and lie
    // within the codes' range. `room` is aligned to a cache line.
    void (*encode)(int bits, const int16_t* values, int columns, void* room, uint8_t* row,
                   size_t row_bytes);
};

// Some pages of one key-value head's cache. A page has a block of keys, (head_dim, kPage), and one
// of values, (kPage, head_dim). Cells are float16, or int8 followed by a float32 scale for each
// position.
struct Pages {
    const uint8_t *keys, *values;  // the first page's
    size_t stride;
    int count;
    int head_dim;
};

// Up to kQueries queries of one key-value head.
struct Queries {
    int count;
    const float* vectors[kQueries];  // rotated and scaled
    float* scores[kQueries];         // one for each position of the pages
    float totals[kQueries];          // of the scores, once they are exponentiated
    float* outputs[kQueries];
};

// The two halves of attention. `scratch` has head_dim floats, rounded up to pages, for each query.
struct AttendKernels {
    // Sets the scores for the pages from `first` to `end`.
    void (*score)(const Queries& queries, const Pages& pages, int first, int end, float* scratch);
    // Sets the outputs' channels from `first` to `end`, multiples of 8: the mean of the first
    // `length` positions' values, weighted by the scores.
    void (*weigh)(const Queries& queries, const Pages& pages, int length, int first, int end,
                  float* scratch);
};

// Vectors that each lie `offset` bytes after their start. Cells are float16, or int8 followed by a
// float32 scale.
struct Scattered {
    const uint8_t* const* starts;
    int count;
    size_t offset;
    int size;  // a multiple of 8
};

// For `count` queries, whose inputs and outputs lie a stride apart.
struct ScatteredKernels {
    // out[v] = or += vector v times x.
    void (*dot)(const Scattered& vectors, const float* x, size_t x_stride, int count, bool add,
                float* out, size_t out_stride);
    // out = the sum of each vector v times x[v].
    void (*sum)(const Scattered& vectors, const float* x, size_t x_stride, int count, float* out,
                size_t out_stride);
};

// Of some scores: the largest, and the sum of the exponentials of their distances from it.
struct Softened {
    float peak, total;
};

// One token, as one value head of a Gated DeltaNet sees it.
struct DeltaToken {
    const float *query, *key, *value;
    float* out;
    float decay, strength;
    float overlap;  // the query times the key
};

// Every size is a multiple of 8.
struct DeltaKernels {
    float (*inner_product)(const float* a, const float* b, int size);
    // Takes a head's matrix through the tokens, from `source` to `target`, which may be the same.
    // It lies in strips of 32 columns, one whole strip after another.
    void (*rule)(const DeltaToken* tokens, int count, int rows, int columns, const float* source,
                 float* target);
};

// One token, as one head of a Mamba-2 mixer sees it.
struct MambaToken {
    const float *query, *key;
    const float* value;  // times the step
    float* out;          // is added to
    float decay;
};

// A source's matrix meets its inputs in spans of columns, each rounded to int16 in steps of its
// own.
constexpr int kSourceSpan = 512;
constexpr int kSourceRows = 6, kSourceTokens = 16;  // that are multiplied at a time

// One span of some tokens.
struct SourcePanel {
    int32_t pairs[kSourceSpan / 2][kSourceTokens];  // neighbouring columns
    float steps[kSourceTokens];
};

struct SourceKernels {
    // Rounds a span, and pads it with zeros to a multiple of 16. Returns its step, which is NaN
    // unless every value is finite. The product of two spans fits an int32.
    float (*narrow)(const float* x, int size, int16_t* out);
    // sums (kSourceRows, kSourceTokens) += the products with rows (kSourceRows, kSourceSpan).
    void (*multiply)(const int16_t* rows, const float* row_steps, const SourcePanel& panel,
                     int size, float* sums);
};

struct Kernels {
    const char* name;
    FloatKernels f16, q4_0;
    NibbleKernels nibbles;

    // out[r] = x[order[r]] - centre[r], or 0 where that times norms[r] is below the threshold.
    // Returns the number of rows so skipped.
    int (*select)(const float* x, const int32_t* order, const float* centre, const float* norms,
                  int count, float threshold, float* out);
    // x *= scales; then each group's largest magnitude, or NaN. x is padded to whole groups.
    void (*peaks)(float* x, const float* scales, int count, float* peaks);
    // Fills in each group's values, x / (scale * unit) rounded, and its start.
    void (*round)(const float* x, float unit, int count, Group* groups);
    // The orthonormal transform of one block plus a constant, in place.
    void (*hadamard)(float* x, int size, float added);
    // out = or += x * unit * (columns, or if that is null `top`) + bias, which may be null.
    void (*rescale)(const float* x, int size, float unit, const float* columns, float top,
                    const float* bias, bool add, float* out);

    // LayerNorm with a bias, and RMSNorm without.
    void (*norm)(const float* x, const float* weight, const float* bias, int size, float eps,
                 float* out);
    // up may be null.
    void (*activate)(const float* gate, const float* up, int size, Activation activation,
                     float threshold, float* out);
    // Saturates, so that a large key cannot become infinite.
    void (*store_halves)(const float* x, int size, uint16_t* out, size_t out_stride);
    // Rounds to int8. Returns the scale, which is NaN unless every value is finite.
    float (*store_bytes)(const float* x, int size, int8_t* out, size_t out_stride);
    // Spreads a head's outliers over its channels, in place. Orthonormal, and its own inverse.
    void (*mix_head)(float* x, int size);
    AttendKernels attend_halves, attend_bytes;
    // Exponentiates the scores from `first` to `length`, less their largest, and zeroes the rest.
    // Returns their sum. Unless `cap` is 0, they first become cap * tanh(score / cap). The sink
    // is one more score, which only joins the sum; minus infinity stands for none.
    float (*exponentiate)(float* scores, int first, int length, int padded, float cap, float sink);
    ScatteredKernels scattered[2];  // for float16, and for int8
    // `exponentiate` for all of the scores, which have room for a multiple of 8.
    Softened (*soften)(float* scores, int length);
    // Reads `size` floats, a multiple of 64, as fast as it can.
    float (*read)(const float* x, size_t size);
    // out = SiLU of the sum of each tap's input times its weights, and of the bias, which may be
    // null. `size` is a multiple of 8.
    void (*convolve)(const float* const* inputs, const float* weights, size_t weight_stride,
                     const float* bias, int taps, int size, float* out);
    DeltaKernels delta;
    // As `delta.rule`, with the same layout.
    void (*mamba_scan)(const MambaToken* tokens, int count, int rows, int columns,
                       const float* source, float* target);
    // For nibbles that are 4-bit floats. Sums are of twice their values, and lie in column order.
    // It has no `dot`.
    NibbleKernels mxfp4;
    TrellisKernels trellis;
    SourceKernels source;  // null where integers are no faster than the floats of BLAS
};

extern const Kernels kPortable, kAvx2, kNeon;
// The rest of that table is AVX2's.
extern const NibbleKernels kAvx512Nibbles;
extern const decltype(TrellisKernels::axpy) kAvx512TrellisAxpy;

// The tables that this processor can run, fastest first, ending in a null.
const Kernels* const* available_kernels();

}  // namespace hotcold
