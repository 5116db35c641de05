/* A step of Adam or AdamW on float32 tensors.
 *
 * Where the gradient and both averages are zero, as in the rows of a table that no batch has used,
 * the step changes nothing but for weight decay. Such values are only read. With `idle`, a flag
 * for each block that idle_rows.py keeps between steps, they are not even read.
 */
#include "vectors.h"
#include "tasks.h"

#define BLOCK 64 /* values that are skipped together, or sent together */
#define AHEAD 512
#define TASKS 12 /* for each thread */

typedef struct { float *weights, *gradient, *mean, *square; const float *step; long count; uint8_t *idle; } Tensors;
typedef struct { float coupled, kept, rest1, beta2, rest2, eps, rate, inverse_root; int skips; } Settings;

/* Each `step` has been advanced already. */
#define GIVEN const Tensors *tensors, long count, double lr, double beta1, double beta2, double eps, double decay, long decoupled
#define SETTINGS(t) settings_of(*t.step, lr, beta1, beta2, eps, decay, decoupled)

INLINE Settings settings_of(double step, double lr, double beta1, double beta2, double eps, double decay, long decoupled) {
  Settings s = {decoupled ? 0 : decay, decoupled ? 1 - lr * decay : 1, 1 - beta1, beta2, 1 - beta2, eps,
                lr / (1 - __builtin_pow(beta1, step)), 1 / __builtin_sqrt(1 - __builtin_pow(beta2, step))};
  s.skips = !s.coupled && s.eps > 0 && __builtin_isfinite(s.rate);
  return s;
}

INLINE void update(Tensors t, Settings s, long at, long count) {
  vec weight = load_some(t.weights, at, count, 0), slope = load_some(t.gradient, at, count, 0);
  vec mean = load_some(t.mean, at, count, 0), square = load_some(t.square, at, count, 0);
  if (s.coupled) slope += s.coupled * weight;
  /* Opaque, so that each copy of this code fuses the same products, and so rounds alike. */
  weight *= s.kept, square *= s.beta2;
  KEEP(weight);
  KEEP(square);
  mean += s.rest1 * (slope - mean), square += s.rest2 * slope * slope;
  weight -= s.rate * mean / (root(square) * s.inverse_root + s.eps);
  store_some(t.weights, at, weight, count, 0);
  store_some(t.mean, at, mean, count, 0), store_some(t.square, at, square, count, 0);
}

INLINE int is_idle(Tensors t, long at) {
  bits all = {0};
  UNROLL for (long i = at; i < at + BLOCK; i += LANES)
    all |= (bits)load(t.gradient, i, 0) | (bits)load(t.mean, i, 0) | (bits)load(t.square, i, 0);
  return !any(all);
}

/* This and `step_block` give whether the weights have changed. */
INLINE int decay_block(Tensors t, Settings s, long at) {
  if (s.kept == 1) return 0;
  for (long i = at; i < at + BLOCK; i += LANES) store(t.weights, i, load(t.weights, i, 0) * s.kept, 0);
  return 1;
}

INLINE int step_block(Tensors t, Settings s, long at) {
  if (at + BLOCK > t.count) {
    for (; at < t.count; at += LANES) update(t, s, at, t.count - at);
    return 1;
  }
  UNROLL for (long i = at + AHEAD; i < at + AHEAD + BLOCK; i += 16)
    __builtin_prefetch(t.gradient + i), __builtin_prefetch(t.mean + i), __builtin_prefetch(t.square + i);
  if (at + AHEAD / 2 < t.count && t.square[at + AHEAD / 2])
    UNROLL for (int i = 0; i < BLOCK; i += 16) __builtin_prefetch(t.weights + at + AHEAD / 2 + i);
  if (s.skips && is_idle(t, at)) return decay_block(t, s, at);
  UNROLL for (int i = 0; i < BLOCK; i += LANES) update(t, s, at + i, LANES);
  return 1;
}

INLINE void step_flagged_block(Tensors t, Settings s, long at) {
  long later = at + 2 * AHEAD;
  if (later < t.count && !t.idle[later / BLOCK]) UNROLL for (long i = later; i < later + BLOCK; i += 16) {
    __builtin_prefetch(t.gradient + i), __builtin_prefetch(t.weights + i);
    __builtin_prefetch(t.mean + i), __builtin_prefetch(t.square + i);
  }
  uint8_t *idle = t.idle + at / BLOCK;
  *idle = s.skips && (*idle || is_idle(t, at));
  if (*idle) decay_block(t, s, at);
  else UNROLL for (int i = 0; i < BLOCK; i += LANES) update(t, s, at + i, LANES);
}

/* Where part `part` of `parts` begins. */
INLINE long edge(Tensors t, long part, long parts) { return (t.count + BLOCK - 1) / BLOCK * part / parts * BLOCK; }

void step(GIVEN, long threads) {
  EACH_TASK(task, TASKS * threads)
    for (long n = 0; n < count; n++) {
      Tensors t = tensors[n];
      long at = edge(t, task, TASKS * threads), end = edge(t, task + 1, TASKS * threads);
      if (at < end) for (Settings s = SETTINGS(t); at < end; at += BLOCK) {
        if (t.idle && at + BLOCK <= t.count) step_flagged_block(t, s, at);
        else step_block(t, s, at);
      }
    }
}

/* A slot holds blocks of new weights, and then their places. An unused one's tensor is -1. */
typedef struct { int32_t tensor; uint32_t block; } Place;

INLINE long room_in(long bytes) { return bytes / (BLOCK * sizeof(float) + sizeof(Place)); }

/* Steps the share of worker `rank`, and copies the blocks that change into `slot`, until that is
 * full. Each thread goes on from its place in `progress`, whose tensor is `count` once it is done. */
void step_share(GIVEN, long rank, long workers, Place *progress, float *slot, long bytes, long threads) {
  long room = room_in(bytes);
  Place *places = (Place *)(slot + room * BLOCK);
  PARALLEL for (long part = 0; part < threads; part++) {
    long used = room * part / threads, limit = room * (part + 1) / threads;
    Place own = progress[part];
    for (; own.tensor < count; own = (Place){own.tensor + 1}) {
      Tensors t = tensors[own.tensor];
      Settings s = SETTINGS(t);
      long at = most(edge(t, rank * threads + part, workers * threads), (long)own.block * BLOCK);
      long end = edge(t, rank * threads + part + 1, workers * threads);
      for (; at < end && used < limit; at += BLOCK)
        if (step_block(t, s, at)) {
          UNROLL for (long i = 0; i < BLOCK; i += LANES)
            store(slot, used * BLOCK + i, load_some(t.weights, at + i, t.count - at - i, 0), 0);
          places[used++] = (Place){own.tensor, at / BLOCK};
        }
      own.block = at / BLOCK;
      if (at < end) break;
    }
    memset(places + used, -1, (limit - used) * sizeof(Place));
    progress[part] = own;
  }
}

void receive(const Tensors *tensors, const float *slot, long bytes, long threads) {
  long room = room_in(bytes);
  const Place *places = (const Place *)(slot + room * BLOCK);
  PARALLEL for (long n = 0; n < room; n++) {
    Place own = places[n], later = places[least(n + 8, room - 1)];
    if (own.tensor < 0) continue;
    Tensors t = tensors[own.tensor];
    if (later.tensor >= 0) UNROLL for (int i = 0; i < BLOCK; i += 16)
      __builtin_prefetch(tensors[later.tensor].weights + (long)later.block * BLOCK + i, 1);
    UNROLL for (long i = 0, at = (long)own.block * BLOCK; i < BLOCK; i += LANES)
      store_some(t.weights, at + i, load(slot, n * BLOCK + i, 0), t.count - at - i, 0);
  }
}
