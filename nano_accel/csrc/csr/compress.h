// Lists the nonzeros of up to DEPTH columns of a weight or a mask, in compressed sparse rows (CSR).
//
// Each product makes its own lists. That costs about as much as the read which would have to check
// a kept copy, since a write through `.data` leaves no other trace.
#pragma once

#include "api/csr.h"
#include "arch/threads.h"
#include "csr/sample_tile.h"

enum {
  WORD = PANEL,      // the bits of a uint64_t, so a transposed panel is one word wide
  QUAD = 4,          // each list is padded to a multiple of this
  STRIP = 256,       // a tile's columns that fit L1
  LOW_DENSITY = 12,  // below one in this many, lists as short as a strip cost more than L1 gains
  OVERRUN = 8,       // offsets that may be written past a list
};

_Static_assert((DEPTH - 1) * TILE <= UINT16_MAX, "an offset has 16 bits");

// A list for each of PANEL rows in each strip of columns, in that order.
typedef struct {
  Range entries;
  uint16_t counts[DEPTH / STRIP][PANEL];
} Panel;

typedef struct {
  Panel *panels;
  uint16_t *offsets;  // of each nonzero's column, in a tile
  float *values;
  int64_t strip_width;
  int64_t strips;
  int64_t capacity;
  int64_t used;
} Csr;

// Of `weight` and `mask`, one is null. Only a weight may be `transposed`.
typedef struct {
  const float *weight;
  const uint8_t *mask;
  bool transposed;
  int64_t stride;
  int64_t rows;
  Range columns;
} Source;

INLINE int64_t padded(int64_t count) {
  return (count + QUAD - 1) & -QUAD;
}

INLINE int64_t depth_blocks(CsrShape shape) {
  return ceil_div(shape.inputs, DEPTH);
}

INLINE Range depth_block(CsrShape shape, int64_t block) {
  return split_aligned(shape.inputs, WORD, block, depth_blocks(shape));
}

INLINE int64_t widest_block(CsrShape shape) {
  return min(shape.inputs, DEPTH);
}

INLINE int64_t strip_width(CsrShape shape) {
  return shape.most_nonzeros * LOW_DENSITY < shape.outputs * shape.inputs ? DEPTH : STRIP;
}

INLINE int64_t csr_capacity(CsrShape shape) {
  int64_t nonzeros = min(shape.most_nonzeros, shape.outputs * widest_block(shape));
  int64_t lists = shape.outputs * ceil_div(widest_block(shape), strip_width(shape));
  int64_t padding = lists * (QUAD - 1) + ceil_div(shape.outputs, PANEL) * OVERRUN;
  return round_up(nonzeros + padding, LINE_BYTES);
}

INLINE int64_t panels_bytes(CsrShape shape) {
  return round_up(ceil_div(shape.outputs, PANEL) * sizeof(Panel), LINE_BYTES);
}

INLINE int64_t csr_bytes(CsrShape shape, bool has_values) {
  return panels_bytes(shape) +
         csr_capacity(shape) * (sizeof(uint16_t) + has_values * sizeof(float));
}

INLINE Csr csr_in(void *memory, CsrShape shape) {
  Csr csr = {.panels = memory, .strip_width = strip_width(shape), .capacity = csr_capacity(shape)};
  csr.offsets = (uint16_t *)((char *)memory + panels_bytes(shape));
  csr.values = (float *)(csr.offsets + csr.capacity);
  return csr;
}

// A bit for each lane of a comparison's result.
INLINE uint64_t lane_bits(vint is_true) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)is_true, (__m512i)is_true);
#elif LANES == 8 && defined(__AVX2__)
  return _mm256_movemask_ps((__m256)is_true);
#else
  uint32_t bits = 0;
  UNROLL
  for (int i = 0; i < LANES; i++) {
    bits |= is_true[i] & 1 << i;
  }
  return bits;
#endif
}

// A bit for each of up to WORD values from `start` on.
INLINE uint64_t nonzero_bits(Source s, int64_t start, int64_t count) {
  uint64_t bits = 0;
  if (count < WORD) {
    for (int64_t i = 0; i < count; i++) {
      bits |= (uint64_t)(s.mask ? s.mask[start + i] != 0 : s.weight[start + i] != 0) << i;
    }
  } else if (s.mask) {
    UNROLL
    for (int i = 0; i < WORD; i += LANES) {
      bits |= lane_bits(load_bytes(s.mask + start + i, LANES) > 0) << i;
    }
  } else {
    UNROLL
    for (int i = 0; i < WORD; i += LANES) {
      bits |= lane_bits(load_f32(s.weight + start + i) != 0) << i;
    }
  }
  return bits;
}

// Swaps ever smaller blocks across the diagonal (Warren, Hacker's Delight, 7-3).
INLINE void transpose_bits(uint64_t words[WORD]) {
  uint64_t low = UINT32_MAX;
  UNROLL
  for (int round = 0; round < 6; round++) {
    int size = WORD / 2 >> round;
    for (int block = 0; block < WORD; block += 2 * size) {
      for (int i = block; i < block + size; i++) {
        uint64_t difference = (words[i] >> size ^ words[i + size]) & low;
        words[i] ^= difference << size;
        words[i + size] ^= difference;
      }
    }
    low ^= low << size / 2;
  }
}

typedef uint64_t Bitmap[DEPTH / WORD][PANEL];

INLINE void find_nonzeros(Source s, Range rows, Bitmap bitmap) {
  int64_t width = length(s.columns);
  if (!s.transposed) {
    for (int64_t row = 0; row < length(rows); row++) {
      int64_t start = (rows.begin + row) * s.stride + s.columns.begin;
      for (int64_t column = 0; column < width; column += WORD) {
        bitmap[column / WORD][row] = nonzero_bits(s, start + column, width - column);
      }
    }
    return;
  }
  for (int64_t column = 0; column < round_up(width, WORD); column++) {
    int64_t start = (s.columns.begin + column) * s.stride + rows.begin;
    prefetch_panel_row((Samples){s.weight + start, s.stride, NULL, width - column}, 8);
    bitmap[column / WORD][column % WORD] =
        column < width ? nonzero_bits(s, start, length(rows)) : 0;
  }
  for (int64_t word = 0; word < ceil_div(width, WORD); word++) {
    transpose_bits(bitmap[word]);
  }
}

// Anything if `bits` is 0.
INLINE int64_t trailing_zeros(uint64_t bits) {
#ifdef __AVX2__
  // BSF is microcoded on AMD's CPUs. One without TZCNT would take this for BSF.
  __asm__("tzcnt %0, %0" : "+r"(bits) : : "cc");
  return bits;
#else
  return __builtin_ctzll(bits | 1ull << (WORD - 1));
#endif
}

// It writes several offsets at a time, even past the last, which spares most mispredicted branches.
INLINE void list_row(Bitmap bitmap, int64_t row, Range words, uint16_t *offsets) {
  for (int64_t word = words.begin; word < words.end; word++) {
    uint64_t bits = bitmap[word][row];
    uint16_t *end = offsets + __builtin_popcountll(bits);
    do {
      UNROLL
      for (int i = 0; i < OVERRUN; i++) {
        offsets[i] = (word * WORD + trailing_zeros(bits)) * TILE;
        OPAQUE(offsets);
        bits &= bits - 1;
      }
      offsets += OVERRUN;
    } while (bits);
    offsets = end;
  }
  memset(offsets, 0, QUAD * sizeof *offsets);
}

// The padding is zeros.
INLINE void gather_values(const float *weights, int64_t step, const uint16_t *offsets,
                          int64_t count, float *values) {
  for (int64_t entry = 0; entry < count; entry += QUAD) {
    UNROLL
    for (int i = 0; i < QUAD; i++) {
      values[entry + i] = weights[offsets[entry + i] / TILE * step];
    }
  }
  memset(values + count, 0, QUAD * sizeof *values);
}

INLINE Range words_of(Source s, const Csr *csr, int64_t strip) {
  int64_t end = min(length(s.columns), (strip + 1) * csr->strip_width);
  return (Range){strip * csr->strip_width / WORD, ceil_div(end, WORD)};
}

typedef struct {
  Source source;
  Csr *csr;
} Compress;

static void compress_panel(const void *args, int64_t task, int64_t thread) {
  Source s = ((const Compress *)args)->source;
  Csr *csr = ((const Compress *)args)->csr;
  Panel *panel = csr->panels + task;
  Range rows = {task * PANEL, min(s.rows, (task + 1) * PANEL)};
  Bitmap bitmap;
  find_nonzeros(s, rows, bitmap);
  int64_t size = 0;
  for (int64_t strip = 0; strip < csr->strips; strip++) {
    Range words = words_of(s, csr, strip);
    for (int64_t row = 0; row < length(rows); row++) {
      int64_t count = 0;
      for (int64_t word = words.begin; word < words.end; word++) {
        count += __builtin_popcountll(bitmap[word][row]);
      }
      panel->counts[strip][row] = count;
      size += padded(count);
    }
  }
  int64_t entry = __atomic_fetch_add(&csr->used, size + OVERRUN, __ATOMIC_RELAXED);
  panel->entries = (Range){entry, entry + size};
  if (panel->entries.end + OVERRUN > csr->capacity) {
    return;
  }
  for (int64_t strip = 0; strip < csr->strips; strip++) {
    Range words = words_of(s, csr, strip);
    for (int64_t row = 0; row < length(rows); row++) {
      uint16_t *offsets = csr->offsets + entry;
      int64_t count = panel->counts[strip][row];
      list_row(bitmap, row, words, offsets);
      if (s.transposed) {
        const float *column = s.weight + s.columns.begin * s.stride + rows.begin + row;
        gather_values(column, s.stride, offsets, count, csr->values + entry);
      } else if (s.weight) {
        const float *weights = s.weight + (rows.begin + row) * s.stride + s.columns.begin;
        gather_values(weights, 1, offsets, count, csr->values + entry);
      }
      entry += padded(count);
    }
  }
}

// False if there is no room for them.
INLINE bool compress(Source source, Csr *csr, int64_t threads) {
  csr->used = 0;
  csr->strips = ceil_div(length(source.columns), csr->strip_width);
  parallel_tasks(compress_panel, &(Compress){source, csr}, ceil_div(source.rows, PANEL), threads);
  return csr->used <= csr->capacity;
}
