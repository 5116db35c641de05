/* The coins that PyTorch's generator, a Mersenne Twister, would toss, a whole state at a time. */
#include "vectors.h"

#define WORDS 624
#define FAR 397

/* As `get_state` gives it. `left` is one more than the words that are unused. */
typedef struct { uint64_t seed; int32_t left, seeded; uint64_t next, words[WORDS]; } State;

INLINE uint32_t mixed(uint32_t own, uint32_t next, uint32_t far) {
  return far ^ ((own & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

static void twist(uint32_t *w) {
  _Pragma("omp simd safelen(16)") for (int i = 0; i < WORDS - FAR; i++) w[i] = mixed(w[i], w[i + 1], w[i + FAR]);
  _Pragma("omp simd safelen(16)") for (int i = WORDS - FAR; i < WORDS - 1; i++)
    w[i] = mixed(w[i], w[i + 1], w[i + FAR - WORDS]);
  w[WORDS - 1] = mixed(w[WORDS - 1], w[0], w[FAR - 1]);
}

INLINE uint32_t tempered(uint32_t y) {
  y ^= y >> 11, y ^= y << 7 & 0x9d2c5680, y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

/* A coin takes two words, and is 1 if their last 53 bits are less than `bound`. */
void toss(State *state, uint8_t *coins, long count, long bound, long threads) {
  uint32_t words[WORDS], drawn[WORDS + 1], high = bound >> 32, low = bound;
  long next = state->next, left = state->left - 1, held = 0;
  for (int i = 0; i < WORDS; i++) words[i] = state->words[i];
  while (count) {
    if (!left) twist(words), next = 0, left = WORDS;
    long taken = least(left, 2 * count - held), pairs = (held + taken) / 2;
    _Pragma("omp simd") for (long i = 0; i < taken; i++) drawn[held + i] = tempered(words[next + i]);
    _Pragma("omp simd") for (long i = 0; i < pairs; i++) {
      uint32_t first = drawn[2 * i] & 0x1fffff;
      coins[i] = (first < high) | ((first == high) & (drawn[2 * i + 1] < low));
    }
    drawn[0] = drawn[held + taken - 1], held = (held + taken) % 2;
    next += taken, left -= taken, coins += pairs, count -= pairs;
  }
  for (int i = 0; i < WORDS; i++) state->words[i] = words[i];
  state->next = next, state->left = left + 1;
}
