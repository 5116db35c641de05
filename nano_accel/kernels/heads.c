/* Attention on short sequences. A thread takes one head through every stage while it is in cache.
 *
 * Rows are padded with zeros to whole blocks, and a causal head skips the blocks that are masked.
 * The weights are kept for backward. 16 divides a head's width.
 */
#include "products.h"
#include "tasks.h"

#define BLOCK 16

typedef struct { long batch, head, row; } Strides;
typedef struct { long heads, queries, keys, width, causal, bf16; } Shape;
/* A head's rows in a tensor of (batch, heads, rows, width), and how far on the next head's are. */
typedef struct { void *data; long start, step, next; } Rows;

INLINE long padded(long count) { return (count + BLOCK - 1) / BLOCK * BLOCK; }

INLINE Rows rows_of(void *data, Strides strides, long head, Shape s) {
  long start = head / s.heads * strides.batch + head % s.heads * strides.head;
  long next = (head + 1) / s.heads * strides.batch + (head + 1) % s.heads * strides.head;
  return (Rows){data, start, strides.row, next - start};
}

static void fetch(Rows from, long count, Shape s, float scale, float *to) {
  for (long i = 0; i < count; i++)
    for (long c = 0, at = from.start + i * from.step; c < s.width; c += LANES) {
      __builtin_prefetch(element(from.data, at + from.next + c, s.bf16), 0, 2);
      store(to, i * s.width + c, load(from.data, at + c, s.bf16) * scale, 0);
    }
  memset(to + count * s.width, 0, (padded(count) - count) * s.width * sizeof(float));
}

static void deliver(const float *from, long count, Shape s, float scale, Rows to) {
  for (long i = 0; i < count; i++)
    for (long c = 0, at = to.start + i * to.step; c < s.width; c += LANES) {
      __builtin_prefetch(element(to.data, at + to.next + c, s.bf16), 1, 2);
      store(to.data, at + c, load(from, i * s.width + c, 0) * scale, s.bf16);
    }
}

static void transpose(const float *from, long rows, long width, float *to) {
  for (long i = 0; i < rows; i += LANES)
    for (long c = 0; c < width; c += LANES) transpose_square(from + i * width + c, width, to + c * rows + i, rows);
}

/* One block of rows of a b, into `out`, whose rows are `width` long. */
static void block(const float *a, long a_row, long a_step, const float *b, long b_step, long depth,
                  float *out, long width) {
  product((Factors){a, {b}, a_row, a_step, b_step, depth}, 16, BLOCK, out, width, 0);
}

/* Each lane gets the sum of all, or the largest. */
INLINE vec over_lanes(vec values, int sums) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vec low = ZIP(values, values, 0), high = ZIP(values, values, LANES / 2);
    if (sums) values = low + high;
    else values = choose(low > high, low, high);
  }
  return values;
}

/* Of a block of rows, a stage at a time so that their waits overlap. Row r sees the first
 * `seen + r * more` of its `count` scores, but no more than `keys`. The other weights are 0. */
static void softmax(float *scores, long seen, long more, long keys, long count, float *weights, long step) {
  vec tops[BLOCK], sums[BLOCK];
  ints lanes;
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = i;
  for (long r = 0; r < BLOCK; r++) {
    vec top = (vec){0} - __builtin_inff(), hidden = top;
    for (long j = 0; j < count; j += LANES) {
      vec score = choose(lanes < (int)(least(keys, seen + r * more) - j), load(scores, r * count + j, 0), hidden);
      store(scores, r * count + j, score, 0), top = choose(score > top, score, top);
      __builtin_prefetch(weights + r * step + j, 1);
    }
    tops[r] = over_lanes(top, 0);
  }
  for (long r = 0; r < BLOCK; r++) {
    vec sum = {0};
    for (long at = r * count; at < (r + 1) * count; at += LANES) {
      vec weight = decay(load(scores, at, 0) - tops[r]);
      store(scores, at, weight, 0), sum += weight;
    }
    sums[r] = 1 / over_lanes(sum, 1);
  }
  for (long r = 0; r < BLOCK; r++)
    for (long j = 0; j < count; j += LANES) store(weights, r * step + j, load(scores, r * count + j, 0) * sums[r], 0);
}

static void through_softmax(const float *weights, const float *slopes, long count, float *out, long step) {
  vec means[BLOCK];
  for (long r = 0; r < BLOCK; r++) {
    vec sum = {0};
    for (long j = 0; j < count; j += LANES) {
      __builtin_prefetch(weights + (r + 2 * BLOCK) * step + j, 0, 2);
      sum += load(weights, r * step + j, 0) * load(slopes, r * count + j, 0);
    }
    means[r] = over_lanes(sum, 1);
  }
  for (long r = 0; r < BLOCK; r++)
    for (long j = 0; j < count; j += LANES)
      store(out, r * step + j, load(weights, r * step + j, 0) * (load(slopes, r * count + j, 0) - means[r]), 0);
}

/* `numbers` is the shape, and then each tensor's strides. `scratch` has `room` floats a thread. */
#define COMMON const long *numbers, const float *scale, long count, float *scratch, long room, long threads
#define FOR_EACH_HEAD                                                                     \
  Shape s = *(const Shape *)numbers;                                                      \
  const Strides *strides = (const Strides *)(numbers + 6);                                \
  long tall = padded(s.queries), wide = padded(s.keys), d = s.width;                      \
  long size = most(tall, wide) * d;                                                       \
  EACH_TASK(head, count)
#define OF(tensor, place) rows_of(tensor, strides[place], head, s)

void attend(void *query, void *key, void *value, void *output, float *weights, COMMON) {
  FOR_EACH_HEAD {
    float *q = scratch + part * room, *v = q + size, *turned = v + size, *out = turned + size;
    float *scores = out + size, *own = weights + head * tall * wide;
    fetch(OF(key, 1), s.keys, s, 1, v), transpose(v, wide, d, turned);
    fetch(OF(query, 0), s.queries, s, *scale, q), fetch(OF(value, 2), s.keys, s, 1, v);
    for (long i = 0; i < tall; i += BLOCK) {
      long reach = s.causal ? least(wide, i + BLOCK) : wide;
      block(q + i * d, d, 1, turned, wide, d, scores, reach);
      softmax(scores, s.causal ? i + 1 : wide, s.causal, s.keys, reach, own + i * wide, wide);
      block(own + i * wide, wide, 1, v, d, reach, out + i * d, d);
    }
    deliver(out, s.queries, s, 1, OF(output, 3));
  }
}

void attend_back(void *query, void *key, void *value, void *gradient, void *to_query, void *to_key,
                 void *to_value, const float *weights, COMMON) {
  FOR_EACH_HEAD {
    float *g = scratch + part * room, *x = g + size, *turned = x + size, *out = turned + size;
    float *slopes = out + size, *all = slopes + BLOCK * wide;
    const float *own = weights + head * tall * wide;
    fetch(OF(value, 2), s.keys, s, 1, x), transpose(x, wide, d, turned);
    fetch(OF(gradient, 3), s.queries, s, 1, g), fetch(OF(key, 1), s.keys, s, 1, x);
    for (long i = 0; i < tall; i += BLOCK) {
      long reach = s.causal ? least(wide, i + BLOCK) : wide;
      block(g + i * d, d, 1, turned, wide, d, slopes, reach);
      through_softmax(own + i * wide, slopes, reach, all + i * wide, wide);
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
