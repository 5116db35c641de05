// A Bernoulli mask from ATen's MT19937 stream, bit-exact, and vectorised over the whole state.
#include "api/pointwise.h"
#include "arch/base.h"

// The parameters n and m of MT19937.
enum {
  N = 624,
  M = 397,
};

// As `Generator.get_state` gives it. `left` is one more than the words that are unused.
typedef struct {
  uint64_t seed;
  int32_t left;
  int32_t seeded;
  uint64_t next;
  uint64_t words[N];
} Mt19937;

INLINE uint32_t twist_word(uint32_t own, uint32_t next, uint32_t far) {
  return far ^ ((own & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

static void twist(uint32_t *words) {
#pragma omp simd safelen(16)
  for (int i = 0; i < N - M; i++) {
    words[i] = twist_word(words[i], words[i + 1], words[i + M]);
  }
#pragma omp simd safelen(16)
  for (int i = N - M; i < N - 1; i++) {
    words[i] = twist_word(words[i], words[i + 1], words[i + M - N]);
  }
  words[N - 1] = twist_word(words[N - 1], words[0], words[M - 1]);
}

INLINE uint32_t temper(uint32_t y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680;
  y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

void KERNEL(bernoulli)(void *generator_state, uint8_t *mask, long count, long threshold) {
  Mt19937 *state = generator_state;
  uint32_t words[N];
  uint32_t drawn[N + 1];
  uint32_t threshold_high = threshold >> 32;
  uint32_t threshold_low = threshold;
  long next = state->next;
  long left = state->left - 1;
  long carried = 0;  // 1 if a sample's first word was the last before a twist
  for (int i = 0; i < N; i++) {
    words[i] = state->words[i];
  }
  while (count) {
    if (!left) {
      twist(words);
      next = 0;
      left = N;
    }
    long taken = min(left, 2 * count - carried);
    long samples = (carried + taken) / 2;
#pragma omp simd
    for (long i = 0; i < taken; i++) {
      drawn[carried + i] = temper(words[next + i]);
    }
#pragma omp simd
    for (long i = 0; i < samples; i++) {
      uint32_t high = drawn[2 * i] & 0x1fffff;
      mask[i] =
          (high < threshold_high) | ((high == threshold_high) & (drawn[2 * i + 1] < threshold_low));
    }
    drawn[0] = drawn[carried + taken - 1];
    carried = (carried + taken) % 2;
    next += taken;
    left -= taken;
    mask += samples;
    count -= samples;
  }
  for (int i = 0; i < N; i++) {
    state->words[i] = words[i];
  }
  state->next = next;
  state->left = left + 1;
}
