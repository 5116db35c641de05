/* A step of Adam or AdamW on float32 tensors.
 *
 * Where the gradient and both averages are zero, as in the rows of a table that no batch has used,
 * the step changes nothing but for weight decay. Such values are only read.
 */
#include "vectors.h"

#define BLOCK 64 /* values that are skipped together */
#define AHEAD 1024

typedef struct { float *weights, *gradient, *mean, *square; const float *step; long count; } Tensors;
typedef struct { float coupled, kept, rest1, beta2, rest2, eps, rate, inverse_root; } Settings;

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

/* `step` has been advanced already. */
void step(const Tensors *tensors, long count, double lr, double beta1, double beta2, double eps,
          double decay, long decoupled, long threads) {
  PARALLEL for (long part = 0; part < threads; part++)
    for (long n = 0; n < count; n++) {
      Tensors t = tensors[n];
      Settings s = {decoupled ? 0 : decay, decoupled ? 1 - lr * decay : 1, 1 - beta1, beta2, 1 - beta2, eps,
                    lr / (1 - __builtin_pow(beta1, *t.step)), 1 / __builtin_sqrt(1 - __builtin_pow(beta2, *t.step))};
      int skips = !s.coupled && s.eps > 0 && __builtin_isfinite(s.rate);
      long blocks = t.count / BLOCK, at = blocks * part / threads * BLOCK;
      for (; at < blocks * (part + 1) / threads * BLOCK; at += BLOCK) {
        UNROLL for (long i = at + AHEAD; i < at + AHEAD + BLOCK; i += 16)
          __builtin_prefetch(t.gradient + i), __builtin_prefetch(t.mean + i), __builtin_prefetch(t.square + i);
        if (at + AHEAD / 2 < t.count && t.square[at + AHEAD / 2])
          UNROLL for (int i = 0; i < BLOCK; i += 16) __builtin_prefetch(t.weights + at + AHEAD / 2 + i);
        if (!(skips && is_idle(t, at))) UNROLL for (int i = 0; i < BLOCK; i += LANES) update(t, s, at + i, LANES);
        else if (s.kept != 1)
          for (long i = at; i < at + BLOCK; i += LANES) store(t.weights, i, load(t.weights, i, 0) * s.kept, 0);
      }
      for (; part == threads - 1 && at < t.count; at += LANES) update(t, s, at, t.count - at);
    }
}
