// How matmul is cut into items for the threads, and each item into blocks.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/loops.h"

namespace outsize::OUTSIZE_ISA {

// Panels that a thread reads side by side. One sequential stream cannot fill the bus.
constexpr int kStreams = 4;
constexpr int64_t kBlockTokens = 256;
constexpr int64_t kItemsPerThread = 4;
// Up to this many tokens, the time goes on reading the weights, and long streams matter.
constexpr int64_t kFewTokens = 32;

// Up to kStreams panels, `spacing` panels apart, and the tokens to multiply by them.
struct Block {
  const char* slab;
  int64_t first_panel;  // Within the slab.
  int64_t first_row, panel_count, spacing;
  int64_t first_token, tokens;
};

// One weight's spans: runs of panels that lie within a slab.
struct Spans {
  int64_t panels, slab_panels, length, in_slab, count;

  Spans(const MatmulArgs& args, int64_t wanted_length)
      : panels(ceil_div(args.rows, kPanelRows)),
        slab_panels(lesser(panels, args.slab_rows / kPanelRows)),
        length(lesser(wanted_length, slab_panels)),
        in_slab(ceil_div(slab_panels, length)),
        count(panels / slab_panels * in_slab + ceil_div(panels % slab_panels, length)) {}
};

struct Range {
  int64_t first, end;
};

// Calls body(token, row, place among the block's sums) for each vector of results.
template <class Body>
OUTSIZE_INLINE void each_result(const Block& block, Range tokens, Range panels, const Body& body) {
  for (int64_t token = tokens.first; token < tokens.end; ++token) {
    for (int64_t panel = panels.first; panel < panels.end; ++panel) {
      body(block.first_token + token, block.first_row + panel * block.spacing * kPanelRows,
           token * kStreams + panel);
    }
  }
}

OUTSIZE_INLINE void write_sums(const MatmulArgs& args, const Block& block, const F32* sums,
                               Range tokens, Range panels) {
  each_result(block, tokens, panels, [&](int64_t token, int64_t row, int64_t place) {
    finish_sums(args, token, row, sums[place]);
  });
}

inline void write_block(const MatmulArgs& args, const Block& block, const F32* sums) {
  write_sums(args, block, sums, {0, block.tokens}, {0, block.panel_count});
}

// Each stream takes consecutive panels of the span, so fetching past the end of a panel fetches the
// one that it needs next.
template <class Multiply>
void multiply_span(const MatmulArgs& args, const Spans& spans, int64_t span, Block block,
                   const Multiply& multiply) {
  const int64_t slab = span / spans.in_slab, begin = span % spans.in_slab * spans.length;
  const int64_t first = slab * spans.slab_panels + begin;
  const int64_t count =
      lesser(lesser(spans.length, spans.slab_panels - begin), spans.panels - first);
  block.slab = reinterpret_cast<const char*>(args.slabs[slab]);
  block.spacing = ceil_div(count, kStreams);
  for (int64_t step = 0; step < block.spacing; ++step) {
    block.first_panel = begin + step;
    block.first_row = (first + step) * kPanelRows;
    block.panel_count = ceil_div(count - step, block.spacing);
    F32 sums[kBlockTokens * kStreams];
    for (int64_t i = 0; i < block.tokens * kStreams; ++i) sums[i] = zero();
    multiply(args, block, sums);
  }
}

// Calls multiply(args, block, sums) for every block of the chain of weights, which is to write it.
// An item is a span for one block of tokens. Both shrink until every thread has work.
template <class Multiply>
void multiply_blocks(Team& team, const MatmulArgs& chain, const Multiply& multiply) {
  if (chain.tokens == 0) return;
  int64_t panels = 0, all_spans = 0;
  for (auto* args = &chain; args; args = args->next) panels += ceil_div(args->rows, kPanelRows);
  const int64_t wanted = kItemsPerThread * team.size(), fours = ceil_div(panels, kStreams);
  int64_t token_blocks = ceil_div(chain.tokens, kBlockTokens), length = kStreams;
  if (chain.tokens > kFewTokens) {
    token_blocks = greater(token_blocks, lesser(ceil_div(wanted, fours), chain.tokens / 16));
  } else if (fours >= wanted) {
    length *= team.size() == 1 ? fours : ceil_div(fours, wanted);
  } else if (fours < 2 * team.size()) {
    length = panels < 4 * team.size() ? 1 : 2;
  }
  const int64_t block_tokens = lesser(kBlockTokens, ceil_div(chain.tokens, 16 * token_blocks) * 16);
  for (auto* args = &chain; args; args = args->next) all_spans += Spans(*args, length).count;

  parallel_for(team, ceil_div(chain.tokens, block_tokens) * all_spans, [&](int64_t item) {
    Block block;
    block.first_token = item / all_spans * block_tokens;
    block.tokens = lesser(block_tokens, chain.tokens - block.first_token);
    int64_t span = item % all_spans;
    for (auto* args = &chain;; args = args->next) {
      const Spans spans(*args, length);
      if (span < spans.count) return multiply_span(*args, spans, span, block, multiply);
      span -= spans.count;
    }
  });
}

}  // namespace outsize::OUTSIZE_ISA
