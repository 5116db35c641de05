/* Attention on short sequences. A thread takes one head through every stage while it is in cache.
 *
 * Rows are padded with zeros to whole blocks, and a causal head skips the blocks that are masked.
 * The weights are kept for backward. 16 divides a head's width.
 */
#include "products.h"

#define BLOCK 16

typedef struct { long batch, head, row; } Strides;
typedef struct { long heads, queries, keys, width, causal, bf16; } Shape;
/* A head's rows in a tensor of (batch, heads, rows, width). */
typedef struct { void *data; long start, step; } Rows;

INLINE long padded(long count) { return (count + BLOCK - 1) / BLOCK * BLOCK; }

INLINE Rows rows_of(void *data, Strides strides, long head, Shape s) {
  return (Rows){data, head / s.heads * strides.batch + head % s.heads * strides.head, strides.row};
}

static void fetch(Rows from, long count, Shape s, float scale, float *to) {
  for (long i = 0; i < count; i++)
    for (long c = 0; c < s.width; c += LANES)
      store(to, i * s.width + c, load(from.data, from.start + i * from.step + c, s.bf16) * scale, 0);
  memset(to + count * s.width, 0, (padded(count) - count) * s.width * sizeof(float));
}

static void deliver(const float *from, long count, Shape s, float scale, Rows to) {
  for (long i = 0; i < count; i++)
    for (long c = 0; c < s.width; c += LANES)
      store(to.data, to.start + i * to.step + c, load(from, i * s.width + c, 0) * scale, s.bf16);
}

static void transpose(const float *from, long rows, long width, float *to) {
  for (long i = 0; i < rows; i += 4)
    for (long c = 0; c < width; c += 4) transpose_four(from + i * width + c, width, to + c * rows + i, rows);
}

/* One block of rows of a b, into `out`, whose rows are `width` long. */
static void block(const float *a, long a_row, long a_step, const float *b, long b_step, long depth,
                  float *out, long width) {
  product((Factors){a, {b}, a_row, a_step, b_step, depth}, 16, BLOCK, out, width, 0);
}

INLINE float total(vec values) {
  float sum = 0;
  UNROLL for (int i = 0; i < LANES; i++) sum += values[i];
  return sum;
}

/* Of the first `seen` scores. The rest of the `count` weights are 0. */
static void softmax(float *scores, long seen, long count, float *weights) {
  for (long j = seen; j < count; j++) scores[j] = -__builtin_inff();
  vec tops = load(scores, 0, 0), sums = {0};
  for (long j = LANES; j < count; j += LANES) tops = choose(load(scores, j, 0) > tops, load(scores, j, 0), tops);
  float top = tops[0];
  UNROLL for (int i = 1; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
  for (long j = 0; j < count; j += LANES) {
    vec weight = decay(load(scores, j, 0) - top);
    store(scores, j, weight, 0), sums += weight;
  }
  float share = 1 / total(sums);
  for (long j = 0; j < count; j += LANES) store(weights, j, load(scores, j, 0) * share, 0);
}

static void through_softmax(const float *weights, const float *slopes, long count, float *out) {
  vec sums = {0};
  for (long j = 0; j < count; j += LANES) sums += load(weights, j, 0) * load(slopes, j, 0);
  float mean = total(sums);
  for (long j = 0; j < count; j += LANES) store(out, j, load(weights, j, 0) * (load(slopes, j, 0) - mean), 0);
}

/* `numbers` is the shape, and then each tensor's strides. `scratch` has `room` floats a thread. */
#define COMMON const long *numbers, const float *scale, long count, float *scratch, long room, long threads
#define FOR_EACH_HEAD                                                                     \
  Shape s = *(const Shape *)numbers;                                                      \
  const Strides *strides = (const Strides *)(numbers + 6);                                \
  long tall = padded(s.queries), wide = padded(s.keys), d = s.width;                      \
  long most = (tall > wide ? tall : wide) * d;                                            \
  PARALLEL for (long part = 0; part < threads; part++)                                    \
    for (long head = count * part / threads; head < count * (part + 1) / threads; head++)
#define OF(tensor, place) rows_of(tensor, strides[place], head, s)

void attend(void *query, void *key, void *value, void *output, float *weights, COMMON) {
  FOR_EACH_HEAD {
    float *q = scratch + part * room, *v = q + most, *turned = v + most, *out = turned + most;
    float *scores = out + most, *own = weights + head * tall * wide;
    fetch(OF(key, 1), s.keys, s, 1, v), transpose(v, wide, d, turned);
    fetch(OF(query, 0), s.queries, s, *scale, q), fetch(OF(value, 2), s.keys, s, 1, v);
    for (long i = 0; i < tall; i += BLOCK) {
      long reach = s.causal ? least(wide, i + BLOCK) : wide;
      block(q + i * d, d, 1, turned, wide, d, scores, reach);
      for (long r = 0; r < BLOCK; r++)
        softmax(scores + r * reach, least(s.keys, s.causal ? i + r + 1 : wide), reach, own + (i + r) * wide);
      block(own + i * wide, wide, 1, v, d, reach, out + i * d, d);
    }
    deliver(out, s.queries, s, 1, OF(output, 3));
  }
}

void attend_back(void *query, void *key, void *value, void *gradient, void *to_query, void *to_key,
                 void *to_value, const float *weights, COMMON) {
  FOR_EACH_HEAD {
    float *g = scratch + part * room, *x = g + most, *turned = x + most, *out = turned + most;
    float *slopes = out + most, *all = slopes + BLOCK * wide;
    const float *own = weights + head * tall * wide;
    fetch(OF(value, 2), s.keys, s, 1, x), transpose(x, wide, d, turned);
    fetch(OF(gradient, 3), s.queries, s, 1, g), fetch(OF(key, 1), s.keys, s, 1, x);
    for (long i = 0; i < tall; i += BLOCK) {
      long reach = s.causal ? least(wide, i + BLOCK) : wide;
      block(g + i * d, d, 1, turned, wide, d, slopes, reach);
      for (long r = 0; r < BLOCK; r++)
        through_softmax(own + (i + r) * wide, slopes + r * reach, reach, all + (i + r) * wide);
      block(all + i * wide, wide, 1, x, d, reach, out + i * d, d);
    }
    deliver(out, s.queries, s, *scale, OF(to_query, 4));
    fetch(OF(query, 0), s.queries, s, *scale, x);
    for (long j = 0; j < wide; j += BLOCK) {
      long first = s.causal ? least(j, tall) : 0;
      block(all + first * wide + j, 1, wide, x + first * d, d, tall - first, out + j * d, d);
      block(own + first * wide + j, 1, wide, g + first * d, d, tall - first, turned + j * d, d);
    }
    deliver(out, s.keys, s, 1, OF(to_key, 5)), deliver(turned, s.keys, s, 1, OF(to_value, 6));
  }
}
