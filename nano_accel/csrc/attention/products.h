// The three kinds of product that a block of queries takes part in, in float32, int16 or bf16.
#pragma once

#include "api/attention.h"
#include "gemm/int16_small.h"

enum {
  KEYS_PER_SCALE = 256,  // in a weighted sum in int16
};

INLINE int64_t padded(int64_t count) {
  return round_up(count, PANEL_WIDTH);
}

// Neighbouring queries of one head, and the keys that they need.
typedef struct {
  int64_t batch;
  int64_t head;
  Range queries;  // the whole block
  Range live;     // from an even query on
  Range keys;     // whole panels
} Block;

INLINE int64_t even_rows(Block b) {
  return round_up(length(b.live), 2);
}

// One head's keys or values. In float32, `rounded` is empty.
typedef struct {
  float *rounded;
  float *values;
} Keys;

INLINE int64_t rounded_keys_floats(AttentionShape s) {
  int64_t keys = padded(s.keys);
  int64_t width = padded(s.head_dim);
  int64_t scales = max(keys, ceil_div(keys, KEYS_PER_SCALE) * width);
  return s.int16 ? keys * width / 2 + scales : s.pairs ? keys * width / 2 : 0;
}

INLINE Keys keys_at(float *memory, AttentionShape s) {
  return (Keys){memory, memory + rounded_keys_floats(s)};
}

// Of `room`, in which a product rounds the factors that belong to its block.
INLINE int64_t room_floats(AttentionShape s) {
  int64_t rows = rounded_floats(s.block, max(KEYS_PER_SCALE, padded(s.head_dim)));
  int64_t transposed = rounded_floats(padded(s.head_dim) + PANEL_WIDTH * MR, s.block);
  int64_t paired = ceil_div(s.block, 2) * (padded(s.keys) + padded(s.head_dim));
  return s.int16 ? max(rows, transposed) : s.pairs ? paired : 0;
}

// Rounds to bf16, so that a word has two neighbours in a row.
NOINLINE void pair_columns(const float *from, int64_t count, float *to) {
  for (int64_t i = 0; i < count; i += LANES) {
    store(to, i, load_f32(from + i), true);
  }
}

// Likewise for neighbours in a column. An odd last row gets zeros beside it.
NOINLINE void pair_rows(const float *from, int64_t rows, int64_t width, float *to) {
  for (int64_t i = 0; i < rows; i += 2, from += 2 * width, to += width) {
    for (int64_t c = 0; c < width; c += LANES) {
      vuint words = zero_extend(to_bf16(load_f32(from + c)));
      if (i + 1 < rows) {
        words |= zero_extend(to_bf16(load_f32(from + width + c))) << 16;
      }
      store_f32(to + c, (vfloat)words);
    }
  }
}

// `small_gemm`, where the factors are in pairs already, and the depth still counts values.
INLINE void small_bf16_gemm(Operands in, int64_t panel_stride, int64_t rows, int64_t columns,
                            float *out, bool accumulate) {
  in.depth = ceil_div(in.depth, 2);
  in.bf16_pairs = true;
  small_gemm(in, panel_stride, rows, columns, out, accumulate);
}

// From [keys][width] to [keys / PANEL_WIDTH][width][PANEL_WIDTH].
static void transpose_to_panels(const float *from, AttentionShape s, Keys to) {
  int64_t width = padded(s.head_dim);
  int64_t keys = padded(s.keys);
  for (int64_t i = 0; i < keys; i += LANES) {
    float *panel = to.values + i / PANEL_WIDTH * PANEL_WIDTH * width + i % PANEL_WIDTH;
    for (int64_t c = 0; c < width; c += LANES) {
      transpose_lanes(from + i * width + c, width, panel + c * PANEL_WIDTH, PANEL_WIDTH);
    }
  }
  if (s.int16) {
    round_columns(to.values, PANEL_WIDTH, PANEL_WIDTH * width, keys, width,
                  panels_in(to.rounded, keys, width));
  } else if (s.pairs) {
    pair_rows(to.values, keys / PANEL_WIDTH * width, PANEL_WIDTH, to.rounded);
  }
}

// The keys that share their scales with `key`.
INLINE Range depth_block_of(int64_t key, AttentionShape s) {
  int64_t first = key / KEYS_PER_SCALE * KEYS_PER_SCALE;
  return (Range){first, min(padded(s.keys), first + KEYS_PER_SCALE)};
}

// From `key` to the end of its block.
INLINE Rounded rounded_from(int64_t key, Keys rows, AttentionShape s) {
  int64_t width = padded(s.head_dim);
  Range block = depth_block_of(key, s);
  float *room = rows.rounded + key / KEYS_PER_SCALE * rounded_floats(width, KEYS_PER_SCALE);
  Rounded found = panels_in(room, width, length(block));
  found.words += (key - block.begin) / 2 * found.depth_stride;
  return found;
}

// Prepares [keys][width] for `weighted_sums`.
static void round_by_depth_block(Keys rows, AttentionShape s) {
  int64_t width = padded(s.head_dim);
  if (s.pairs) {
    pair_rows(rows.values, padded(s.keys), width, rows.rounded);
  }
  for (int64_t key = 0; key < s.keys && s.int16; key += KEYS_PER_SCALE) {
    round_columns(rows.values + key * width, width, PANEL_WIDTH, width,
                  length(depth_block_of(key, s)), rounded_from(key, rows, s));
  }
}

// out[queries][keys] = rows[queries][width] times the transposed keys or values.
NOINLINE void times_transposed(const float *rows, Keys panels, Block b, AttentionShape s,
                               float *out, float *room) {
  int64_t width = padded(s.head_dim);
  Operands in = {.a = rows,
                 .a_row_stride = width,
                 .a_depth_stride = 1,
                 .b = {panels.values + b.keys.begin * width},
                 .b_stride = PANEL_WIDTH,
                 .depth = s.head_dim};
  if (s.pairs) {
    pair_columns(rows, even_rows(b) * width, room);
    in.a = room;
    in.a_row_stride = width / 2;
    in.b[0] = panels.rounded + b.keys.begin * width / 2;
    small_bf16_gemm(in, PANEL_WIDTH * width / 2, even_rows(b), length(b.keys), out, false);
    return;
  }
  if (!s.int16) {
    small_gemm(in, PANEL_WIDTH * width, even_rows(b), length(b.keys), out, false);
    return;
  }
  SmallProduct product = {
      .floats = in,
      .panel_stride = PANEL_WIDTH * width,
      .a = rows_in(room, even_rows(b)),
      .b = from_column_on(panels_in(panels.rounded, padded(s.keys), width), b.keys.begin),
      .rows = even_rows(b),
      .columns = length(b.keys),
      .out = out,
  };
  round_rows(rows, width, product.rows, width, product.a);
  small_int16_gemm(&product);
}

// out[queries][width] = weights[queries][keys] times the keys or values.
NOINLINE void weighted_sums(const float *weights, Keys rows, Block b, AttentionShape s, float *out,
                            float *room) {
  int64_t width = padded(s.head_dim);
  Operands in = {.a = weights,
                 .a_row_stride = length(b.keys),
                 .a_depth_stride = 1,
                 .b = {rows.values + b.keys.begin * width},
                 .b_stride = width,
                 .depth = length(b.keys)};
  if (s.pairs) {
    pair_columns(weights, even_rows(b) * in.depth, room);
    in.a = room;
    in.a_row_stride = in.depth / 2;
    in.b[0] = rows.rounded + b.keys.begin / 2 * width;
    small_bf16_gemm(in, PANEL_WIDTH, even_rows(b), width, out, false);
    return;
  }
  if (!s.int16) {
    small_gemm(in, PANEL_WIDTH, even_rows(b), width, out, false);
    return;
  }
  for (int64_t key = b.keys.begin; key < b.keys.end; key += in.depth) {
    in.a = weights + key - b.keys.begin;
    in.b[0] = rows.values + key * width;
    in.depth = min(b.keys.end, depth_block_of(key, s).end) - key;
    SmallProduct product = {
        .floats = in,
        .panel_stride = PANEL_WIDTH,
        .a = rows_in(room, even_rows(b)),
        .b = rounded_from(key, rows, s),
        .rows = even_rows(b),
        .columns = width,
        .out = out,
        .accumulate = key > b.keys.begin,
    };
    round_rows(in.a, in.a_row_stride, product.rows, in.depth, product.a);
    small_int16_gemm(&product);
  }
}

// sums[keys][width] += the transposed weights times rows[queries][width].
NOINLINE void add_to_keys(const float *weights, const float *rows, Block b, AttentionShape s,
                          float *sums, float *room) {
  int64_t width = padded(s.head_dim);
  Operands in = {.a = weights,
                 .a_row_stride = 1,
                 .a_depth_stride = length(b.keys),
                 .b = {rows},
                 .b_stride = width,
                 .depth = length(b.live)};
  if (s.pairs) {
    float *paired_rows = room + ceil_div(in.depth, 2) * length(b.keys);
    pair_rows(weights, in.depth, length(b.keys), room);
    pair_rows(rows, in.depth, width, paired_rows);
    in.a = room;
    in.b[0] = paired_rows;
    small_bf16_gemm(in, PANEL_WIDTH, length(b.keys), width, sums + b.keys.begin * width, true);
    return;
  }
  if (!s.int16) {
    small_gemm(in, PANEL_WIDTH, length(b.keys), width, sums + b.keys.begin * width, true);
    return;
  }
  Rounded columns = panels_in(room, width, in.depth);
  round_columns(rows, width, PANEL_WIDTH, width, in.depth, columns);
  // A few keys at a time, which fill whole panels and whole tiles, and stay in the L1 cache.
  for (int64_t key = b.keys.begin; key < b.keys.end; key += PANEL_WIDTH * MR) {
    int64_t count = min(PANEL_WIDTH * MR, b.keys.end - key);
    in.a = weights + key - b.keys.begin;
    SmallProduct product = {
        .floats = in,
        .panel_stride = PANEL_WIDTH,
        .a = transposed_rows_in(room + rounded_floats(width, in.depth), count),
        .b = columns,
        .rows = count,
        .columns = width,
        .out = sums + key * width,
        .accumulate = true,
    };
    round_transposed_rows(in.a, in.a_depth_stride, count, in.depth, product.a);
    small_int16_gemm(&product);
  }
}
