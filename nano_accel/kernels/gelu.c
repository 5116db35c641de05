/* GELU, and its backward. One exponential gives both the bell curve and its integral. */
#include "vectors.h"
#include "tasks.h"

#define RUN 16384

/* The integral is within 1e-7, by formula 7.1.26 of Abramowitz and Stegun's handbook. */
INLINE vec share_below(vec x, vec bell) {
  vec t = 1 / (1 + 0.3275911f * 0.70710678f * (vec)((ints)x & 0x7fffffff));
  vec series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
  vec tail = (series * t + 0.254829592f) * (t * 0.5f) * bell;
  /* PyTorch's 1 + erf rounds such a tail to 0, which keeps a dead unit's gradients exactly 0. */
  tail = choose(tail < 0x1p-25f, (vec){0}, tail);
  return choose(x > 0, 1 - tail, tail);
}

/* Without `gradient` it gives the function, and with it the backward. LANES divides `count`. */
void gelu(const void *input, const void *gradient, void *output, long count, long bf16, long threads) {
  EACH_TASK(n, (count + RUN - 1) / RUN) for (long at = n * RUN; at < least(count, n * RUN + RUN); at += LANES) {
    vec x = load(input, at, bf16), bell = decay(-0.5f * x * x), below = share_below(x, bell);
    vec y = gradient ? load(gradient, at, bf16) * (below + 0.39894228f * x * bell) : x * below;
    store(output, at, y, bf16);
  }
}
