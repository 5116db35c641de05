// What masks and biases do to one query's scores, and their softmax.
#pragma once

#include "api/attention.h"
#include "arch/vector_math.h"

// Beside an ordinary score, one this low gets a weight of exactly 0.
#define NEGLIGIBLE -1e9f

// Each may be null.
typedef struct {
  const float *bias;
  const float *addend;
  const uint8_t *mask;
  const uint8_t *dropout;
  int64_t visible;  // the keys before the causal edge
} Row;

INLINE int64_t row_start(HeadTensor t, int64_t batch, int64_t head, int64_t row) {
  return batch * t.batch_stride + head * t.head_stride + row * t.row_stride;
}

INLINE const void *row_in(HeadTensor t, int64_t batch, int64_t head, int64_t row,
                          int64_t item_size) {
  return t.data ? (const char *)t.data + row_start(t, batch, head, row) * item_size : NULL;
}

INLINE Row row_of(const Scores *s, AttentionShape shape, int64_t batch, int64_t head,
                  int64_t query) {
  return (Row){row_in(s->bias, batch, head, query, sizeof(float)),
               row_in(s->addend, batch, head, query, sizeof(float)),
               row_in(s->mask, batch, head, query, 1), row_in(s->dropout, batch, head, query, 1),
               s->causal ? min(query + 1, shape.keys) : shape.keys};
}

INLINE vint is_filled(const Scores *s, Row row, int64_t j, int64_t keys) {
  if (!row.mask) {
    return (vint){0};
  }
  vint is_set = load_bytes(row.mask + j, keys - j) != 0;
  return s->fills_where ? is_set : ~is_set;
}

// The scores from key `j` on, given their products.
INLINE vfloat completed(const Scores *s, Row row, vfloat products, int64_t j, int64_t keys) {
  vfloat bias = {0};
  if (row.bias) {
    bias = load_partial(row.bias, j, keys - j, false);
  }
  vint filled = is_filled(s, row, j, keys);
  vfloat scores = products + select_float(filled, splat(s->fill), bias);
  if (row.addend) {
    scores += load_partial(row.addend, j, keys - j, false);
  }
  if (s->fills_score) {
    scores = select_float(filled, splat(s->fill), scores);
  }
  return select_float(first_lanes(row.visible - j), scores, splat(-__builtin_inff()));
}

INLINE vint can_matter(const Scores *s, Row row, int64_t j, int64_t keys) {
  return ~(completed(s, row, (vfloat){0}, j, keys) <= NEGLIGIBLE);
}

// Widens `range` by whole vectors, to the keys that can get any weight from this query.
INLINE Range with_keys_of(Range range, const Scores *s, Row row, int64_t keys) {
  if (!(row.bias || row.addend || row.mask)) {
    return (Range){0, max(range.end, row.visible)};
  }
  int64_t begin = 0;
  while (begin < keys && !any_bit((vuint)can_matter(s, row, begin, keys))) {
    begin += LANES;
  }
  if (begin >= keys) {
    return (Range){0, keys};  // with all of them masked, they may all get the same
  }
  int64_t last = (row.visible - 1) / LANES * LANES;
  while (last >= range.end && !any_bit((vuint)can_matter(s, row, last, keys))) {
    last -= LANES;
  }
  return (Range){min(range.begin, begin), max(range.end, last + LANES)};
}

// `products` holds the keys of `range`, and becomes their scores. Gives the largest.
INLINE vfloat complete_row(const Scores *s, Row row, float *products, Range range, int64_t keys) {
  bool is_plain = !(row.bias || row.addend || row.mask);
  vfloat largest = splat(-__builtin_inff());
  for (int64_t j = range.begin; j < range.end; j += LANES, products += LANES) {
    vfloat scores = load_f32(products);
    if (!is_plain || j + LANES > row.visible) {
      scores = completed(s, row, scores, j, keys);
      store_f32(products, scores);
    }
    largest = select_float(scores > largest, scores, largest);
  }
  return reduce_max(largest);
}

// Gives what the exponentials must be multiplied by.
INLINE vfloat exponentiate_row(float *scores, int64_t count, vfloat largest, bool safe) {
  bool is_empty = safe && largest[0] == -__builtin_inff();
  vfloat shift = splat(is_empty ? 0 : largest[0]);
  vfloat sum = {0};
  for (int64_t j = 0; j < count; j += LANES) {
    vfloat weight = vexp_nonpositive(load_f32(scores + j) - shift);
    store_f32(scores + j, weight);
    sum += weight;
  }
  return 1 / (reduce_sum(sum) + (float)is_empty);
}

INLINE vfloat dropped(const Scores *s, Row row, vfloat values, int64_t j, int64_t keys) {
  if (!row.dropout) {
    return values;
  }
  return values *
         (CONVERT(load_bytes(row.dropout + j, keys - j), vfloat) * (float)s->dropout_scale);
}
