// What every instruction set provides. Plain data only: this header is compiled for all of them,
// and an inline function in it could be linked from a build that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace outsize {

class Team;

// Each format's name, `code` in formats/layouts.py, and bits for a value.
#define OUTSIZE_FLOAT_FORMATS(X) \
  X(kF32, 0, 32)                 \
  X(kF16, 1, 16)                 \
  X(kBF16, 2, 16)                \
  X(kCompressed, 5, 11.25)       \
  X(kFP8, 6, 8.25)               \
  X(kFP8_G32, 42, 9)

// The same for those whose codes are integers, with each one's layout.
#define OUTSIZE_INTEGER_FORMATS(X)                   \
  X(kQ8, 3, 8.5, Q8Layout)                           \
  X(kQ4, 4, 5, Q4Layout)                             \
  X(kMXFP4, 7, 4.25, MXFP4Layout)                    \
  X(kQ4Z, 8, 4.5, Q4ZLayout)                         \
  X(kQ4_0, 9, 4.5, GgufLayout<4, false>)             \
  X(kQ4_1, 10, 5, GgufLayout<4, true>)               \
  X(kQ5_0, 11, 5.5, GgufLayout<5, false>)            \
  X(kQ5_1, 12, 6, GgufLayout<5, true>)               \
  X(kQ8_0, 13, 8.5, GgufLayout<8, false>)            \
  X(kQ4_K, 14, 4.5, GgufKLayout<4>)                  \
  X(kQ5_K, 15, 5.5, GgufKLayout<5>)                  \
  X(kQ6_K, 16, 6.5625, Q6KLayout)                    \
  X(kQ2_K, 17, 2.625, Q2KLayout)                     \
  X(kQ3_K, 18, 3.4375, Q3KLayout)                    \
  X(kQ1_0, 19, 1.125, Q1Layout)                      \
  X(kTQ1_0, 20, 1.6875, TQ1Layout)                   \
  X(kTQ2_0, 21, 2.0625, TQ2Layout)                   \
  X(kIQ1_S, 22, 1.5625, IQ1SLayout)                  \
  X(kIQ1_M, 23, 1.75, IQ1MLayout)                    \
  X(kIQ2_XXS, 24, 2.0625, IQ2XXSLayout)              \
  X(kIQ2_XS, 25, 2.3125, IQ2XSLayout)                \
  X(kIQ2_S, 26, 2.5625, IQ2SLayout)                  \
  X(kIQ3_XXS, 27, 3.0625, IQ3XXSLayout)              \
  X(kIQ3_S, 28, 3.4375, IQ3SLayout)                  \
  X(kIQ4_NL, 29, 4.5, IQ4NLLayout)                   \
  X(kIQ4_XS, 30, 4.25, IQ4XSLayout)                  \
  X(kNVFP4, 31, 4.5, NVFP4Layout)                    \
  X(kNVFP4Scaled, 32, 4.625, ScaledNVFP4Layout)      \
  X(kInt4_G32, 33, 4.5, SymmetricLayout<4>)          \
  X(kInt8_G32, 34, 8.5, SymmetricLayout<8>)          \
  X(kInt8_G128, 35, 8.25, Int8G128Layout)            \
  X(kUInt4_G32, 36, 4.75, ShortZeroPointLayout<32>)  \
  X(kUInt4_G64, 37, 4.375, ShortZeroPointLayout<64>) \
  X(kUInt4_G128, 38, 4.25, ZeroPointLayout<4, 128>)  \
  X(kUInt8_G32, 39, 9, ZeroPointLayout<8, 32>)       \
  X(kUInt8_G128, 40, 8.25, ZeroPointLayout<8, 128>)  \
  X(kQ2_0, 41, 2.25, Q2Layout)

#define OUTSIZE_FORMATS(X) OUTSIZE_FLOAT_FORMATS(X) OUTSIZE_INTEGER_FORMATS(X)
#define OUTSIZE_NAME(name, code, ...) name = code,
#define OUTSIZE_ONE(...) +1
enum class Format : int { OUTSIZE_FORMATS(OUTSIZE_NAME) };
constexpr int kFormats = OUTSIZE_FORMATS(OUTSIZE_ONE);

// The tables of a format whose codes are looked up. formats/codebooks.py fills them in.
struct Codebook {
  int8_t values[16];
  uint16_t grid[2048 + 2];  // A gather reads past the last entry.
};
inline Codebook codebooks[kFormats];

// What a matmul makes of its input: fp32, int8 after a Hadamard transform, or int8 as it is.
enum class Activations : int { kFloat, kRotatedInt8, kInt8 };

static constexpr bool is_rotated(Format format) {
  return format == Format::kQ8 || format == Format::kQ4 || format == Format::kQ4Z;
}

// Those of a format, unless kInt8 is asked for.
static constexpr Activations activations_of(Format format) {
  return is_rotated(format) ? Activations::kRotatedInt8 : Activations::kFloat;
}

// The kinds of multiply-add: fp32, and int8 activations with wide or narrow weights.
enum class Arithmetic : int { kFloat, kBytes, kNibbles };

constexpr int kPanelRows = 16;
constexpr int kGroupColumns = 32;
constexpr int kPageTokens = 16;
constexpr int kSegmentTokens = 256;  // Attention takes a softmax over each, and merges them.
constexpr int kMaxHeadDim = 576;
constexpr int kCompressedGroupBytes = 11 * 64;
constexpr uint32_t kUncompressedPanel = 0xffffffff;
// From this many tokens on, `linear` is faster than `matmul`.
constexpr int kBlockedTokens = 64;
constexpr int kMostFusedWeights = 4;
constexpr int kStateLag = 16;  // How many tokens a recurrent state may have yet to take in.
constexpr int kMaxTaps = 8, kMaxDeltaDim = 128, kMaxStateRows = 256;

// Activations as matmul reads them: one record per group of columns and token, group-major.
struct FloatGroup {
  float values[kGroupColumns];
};
struct Int8Group {
  int8_t values[kGroupColumns];
  float scale;
  int32_t bias;  // -128 times the sum of `values`, since weights are multiplied as unsigned bytes.
  float total;   // `scale` times that sum, for the weights' offsets.
};
// Activations that are not rotated may meet weights with a scale for each half of the group.
struct HalvedInt8Group : Int8Group {
  int32_t half_biases[2];
  float half_totals[2];
  int16_t short_biases[2][2];  // -32 times the sums of a half's even and odd pairs of columns.
};

struct PrepareArgs {
  Activations activations;
  const float* x;
  int64_t tokens, columns;
  void* prepared;
  const int32_t* rows = nullptr;  // Each token's in `x`, if they are not in order.
};

// How an MLP joins its gate and `up`: one of the functions of elementwise.h, with its constants.
struct Gating {
  enum { kGlu, kClampedGlu, kSoftcappedGlu, kSquaredRelu } function;
  float constants[3];
};

// A matrix of floats. A step of 0 broadcasts it, and a column's is otherwise 1.
struct Strided {
  float* data = nullptr;
  int64_t row_step = 0, column_step = 0;
};

struct ElementwiseArgs {
  float constants[3];
  int64_t rows, columns;
  Strided x, y, out;
  // With the result's gradient, `out` gets that of x, as if nothing were broadcast.
  Strided gradient = {}, y_gradient = {};
};

// What becomes of a matmul: residual + factor * it, or swiglu(gate, it). Either matrix has the
// stride of the result.
struct Epilogue {
  const float *residual = nullptr, *gate = nullptr;
  float factor = 1;
  Gating gating = {};
};

struct MatmulArgs {
  Format format;
  const void* x;  // Prepared for `matmul`, and row-major for `linear`.
  int64_t tokens, columns;
  // Consecutive slabs of one weight, `rows` in all. Each but the last holds `slab_rows`.
  const uintptr_t* slabs;
  int64_t slab_rows, rows;
  const float* bias;  // May be null.
  float* out;
  int64_t out_stride;
  int64_t x_stride = columns;  // For `linear`.
  // For `matmul`: another weight for the same `x`, whose work the threads share at the same time.
  const MatmulArgs* next = nullptr;
  Epilogue epilogue = {};
  Activations activations = activations_of(format);  // The same for all of a chain.
};

struct PackArgs {
  Format source_format, format;
  const void* source;  // Row-major.
  int64_t rows, columns;
  void* packed;
};

struct AttentionShape {
  int64_t heads, kv_heads, key_dim, value_dim;
  Format cache_format;
  int64_t window;  // 0 for none.
  float scale;
};

// Scores that each query brings. They are both null, or neither is.
struct QueryBiases {
  float* sinks = nullptr;     // One for each query, in place of its head's.
  float* relative = nullptr;  // `extent` for each, added to its scores by their distance from it.
  int64_t extent = 0;
};

struct AttentionArgs {
  AttentionShape shape;
  const float *queries, *keys, *values;
  const float* sinks;  // May be null. For each head, the score of a position with no value.
  float* out;
  float* softmax;  // May be null. Gets each query's largest score, and its sum of weights.
  int64_t tokens;
  const int32_t* positions;     // Per token.
  const int32_t* table_starts;  // Per token: where its sequence's pages begin in `page_table`.
  const int32_t* page_table;    // Null if the pages lie end to end, starting with that of `from`.
  char* cache;                  // This layer's part of the first page.
  int64_t page_stride;
  // The positions that this call writes and reads, in whole segments. Queries that lie beyond
  // leave their sums in `out` and `softmax`, and the next call carries on from those.
  int64_t from, until;
  const int32_t* last_seen = positions;  // Per token. It never falls within a sequence.
  QueryBiases biases = {};
};

// A batch's sequences. With no table they have no stored states, and one that starts beyond
// position 0 is a branch of the last that does not.
struct Runs {
  const int64_t *bounds, *starts;  // Each one's first row, then the end; and that row's position.
  int64_t count;
  const int32_t *table_starts, *page_table;
  float* pages;
  int64_t page_floats, offset;  // That of this layer, within a state.
};

// kernels/types.py explains this, Rule and DeltaShape.
struct ConvolutionShape {
  int64_t columns, width, dilation, heads;
  bool silu;
};

struct ConvolutionArgs {
  ConvolutionShape shape;
  Runs runs;
  const float *x, *taps, *bias, *token_taps;  // The last two may be null.
  float* out;
};

struct ConvolutionSlopes {
  const float* gradient;
  // That of the sums before silu, and the taps', which is added to. Any may be null.
  float *to_sums, *to_taps, *to_token_taps;
};

enum class Rule : int { kGatedDelta, kKimi, kMamba2 };

struct DeltaShape {
  int64_t key_heads, value_heads, key_dim, value_dim;
  Rule rule = Rule::kGatedDelta;
  float lower_bound = 0, least = 0, most = __builtin_inff();
};

struct DeltaInputArgs {
  DeltaShape shape;
  int64_t tokens;
  const float *qkv, *a, *b, *rates, *biases;
};

struct DeltaInputSlopes {
  float *to_qkv, *to_a, *to_b, *to_rates;  // The last is each token's share.
};

struct DeltaArgs {
  DeltaShape shape;
  Runs runs;
  const float *records, *skips = nullptr;
};

// Each of a row's `outputs` runs is a sum of its `inputs` runs.
struct MixArgs {
  const float *weights, *x;  // [rows, inputs, outputs], or null for ones, and [rows, inputs, run].
  int64_t rows, inputs, outputs, run;
};

constexpr int kMostStreams = 16;  // The largest matrix that `sinkhorn` takes.

struct CombineArgs {
  const float *grouped, *weights;  // Null weights count as ones.
  const int32_t* places;           // The row of `grouped` for each token's choices.
  int64_t tokens, top_k, columns;
};

// One slab of a linear layer, in the backward pass.
struct SlabArgs {
  Format format;
  void* slab;  // The weights, or their gradient.
  int64_t rows, columns, tokens;
  const float* gradient;  // Of the slab's outputs.
  int64_t gradient_stride;
  float* inputs;  // Their gradient, or their values.
  bool fresh;     // Whether to overwrite the result, rather than add to it.
  int64_t inputs_stride = columns;
};

struct NormGradientArgs {
  const float *x, *gain;
  float epsilon;
  int64_t rows, columns;
  const float* gradient;
  float* inverses;                    // Scratch, a float for each row.
  float *x_gradient, *gain_gradient;  // The second may be null, and is added to.
};

struct AttentionGradientArgs {
  AttentionShape shape;
  const float *queries, *keys, *values, *out, *softmax, *gradient;
  float *query_gradient, *key_gradient, *value_gradient;
  const int64_t* bounds;  // Each segment's first token, and then the end of the last.
  const int64_t* starts;  // The position of that token.
  int64_t segments;
  const float* sinks;
  float* sink_gradient;                // May be null, and is added to.
  const int32_t* last_seen = nullptr;  // Null if each token's is its own position.
  QueryBiases biases = {}, bias_gradients = {};
};

// One step's constants.
struct AdamRule {
  float clip, first_rate, second_rate, second_decay, second_correction, epsilon, weight_decay, step;
  float centre = 0;  // What weights decay towards.
};

// These are in sparse_args.h.
struct EntryPages;
struct IndexArgs;
struct LatestRows;
struct PairRotationArgs;
struct PoolArgs;
struct Selection;
struct SparseGradientArgs;
struct SparseQueries;

struct Kernels {
  void (*prepare)(Team&, const PrepareArgs&);
  void (*matmul)(Team&, const MatmulArgs&);
  // The same bits as those two, for float weights, and faster with many tokens.
  void (*linear)(Team&, const MatmulArgs&);
  // False if a value is not finite or too large to quantise.
  bool (*pack)(Team&, const PackArgs&);
  void (*unpack_row)(Format, const void* slab, int64_t row, int64_t columns, float* out);
  void (*unpack)(Team&, Format, const void* slab, int64_t first_panel, int64_t rows,
                 int64_t columns, float* out);
  void (*attention)(Team&, const AttentionArgs&);
  void (*convolve)(Team&, const ConvolutionArgs&);
  void (*delta_inputs)(Team&, const DeltaInputArgs&, float* records);
  void (*delta_rule)(Team&, const DeltaArgs&, float* out);
  // A null gain is all ones.
  void (*rms_norm)(Team&, const float* x, const float* gain, float epsilon, int64_t rows,
                   int64_t columns, float* out);
  // `table` holds each token's cosines, then its sines. A `direction` of -1 turns back.
  void (*rope)(Team&, const float* x, const float* table, int64_t tokens, int64_t heads,
               int64_t head_dim, float direction, float* out);
  // False if there is no such function.
  bool (*elementwise)(Team&, const char* function, const ElementwiseArgs&);
  void (*mix_runs)(Team&, const MixArgs&, float* out);
  void (*sinkhorn)(Team&, const float* x, int64_t rows, int size, int rounds, float epsilon,
                   float* out);
  void (*combine)(Team&, const CombineArgs&, float* out);
  // out = x + factor * y, where a null x counts as zero.
  void (*add_scaled)(Team&, const float* x, const float* y, float factor, int64_t count,
                     float* out);
  void (*log_softmax)(Team&, const float* x, int64_t rows, int64_t columns, float* out);
  int64_t (*first_largest)(const float* x, int64_t count);
  // out = exp((x - shift) * factor)
  void (*exponentials)(const float* x, float shift, float factor, int64_t count, float* out);

  void (*linear_input_gradient)(Team&, const SlabArgs&);
  void (*linear_weight_gradient)(Team&, const SlabArgs&);
  void (*bias_gradient)(Team&, const float* gradient, int64_t rows, int64_t columns, float* sums);
  void (*embedding_gradient)(Team&, const float* gradient, const int32_t* tokens,
                             const int32_t* rows, int64_t count, int64_t columns, float* slab);
  void (*attention_gradient)(Team&, const AttentionGradientArgs&);
  void (*convolve_gradient)(Team&, const ConvolutionArgs&, const ConvolutionSlopes&);
  void (*delta_inputs_gradient)(Team&, const DeltaInputArgs&, const float* gradient,
                                const DeltaInputSlopes&);
  void (*delta_rule_gradient)(Team&, const DeltaArgs&, const float* gradient, float* out,
                              float* to_skips);
  void (*rms_norm_gradient)(Team&, const NormGradientArgs&);
  void (*combine_gradient)(Team&, const CombineArgs&, const float* gradient, float* to_grouped,
                           float* to_weights);
  void (*loss_gradient)(Team&, float* logprobs, const int32_t* labels, const float* weights,
                        int64_t rows, int64_t columns);
  void (*adamw)(Team&, const AdamRule&, float* weights, const float* gradients,
                float* first_moments, float* second_moments, int64_t count);
  double (*sum_squares)(Team&, const float* x, int64_t count);

  void (*keep_latest)(Team&, const LatestRows&);
  void (*pool)(Team&, const PoolArgs&, float* out);
  void (*pool_gradient)(Team&, const PoolArgs&, const float* gradient, float* to_inputs,
                        float* to_bias);
  void (*rope_pairs)(Team&, const PairRotationArgs&, float* out);
  void (*write_entries)(Team&, const EntryPages&, const float* rows);
  void (*choose_entries)(Team&, const IndexArgs&);
  void (*attend_to_entries)(Team&, const SparseQueries&, const EntryPages&, const Selection&);
  void (*attend_to_window)(Team&, const SparseQueries&, const LatestRows&);
  void (*sparse_attention_gradient)(Team&, const SparseGradientArgs&);

  float (*read_memory)(const char* data, int64_t size, int streams, int ahead);
  double (*spin)(Arithmetic, int64_t rounds);
};

}  // namespace outsize
