// A Bernoulli mask from ATen's MT19937 stream, bit-exact, and vectorised over the whole state.
#include "api/pointwise.h"
#include "arch/base.h"

enum {
  N = 624,  // these two are MT19937's parameters n and m
  M = 397,
  STATES = 6,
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

// Appends `count` words to the state that `stream` begins with.
static void twist(uint32_t *stream, int64_t count) {
#pragma omp simd safelen(64)
  for (int64_t i = 0; i < count; i++) {
    stream[i + N] = twist_word(stream[i], stream[i + 1], stream[i + M]);
  }
}

INLINE uint32_t temper(uint32_t y) {
  y ^= y >> 11;
  y ^= y << 7 & 0x9d2c5680;
  y ^= y << 15 & 0xefc60000;
  return y ^ y >> 18;
}

INLINE uint8_t is_below(uint32_t first, uint32_t second, int64_t threshold) {
  return ((int64_t)(temper(first) & 0x1fffff) << 32 | temper(second)) < threshold;
}

// From pairs of words. The first of a pair nearly always decides.
static void draw(const uint32_t *words, int64_t count, int64_t threshold, uint8_t *mask) {
  int32_t high = threshold >> 32;
  int32_t ties = 0;
#pragma omp simd reduction(| : ties)
  for (int64_t i = 0; i < count; i++) {
    int32_t first = temper(words[2 * i]) & 0x1fffff;
    mask[i] = first < high;
    ties |= first == high;
  }
  for (int64_t i = 0; ties && i < count; i++) {
    mask[i] = is_below(words[2 * i], words[2 * i + 1], threshold);
  }
}

void KERNEL(bernoulli)(void *generator_state, uint8_t *mask, int64_t count, int64_t threshold) {
  Mt19937 *state = generator_state;
  // Several states in a row, so that the loops are long and a pair may lie across two.
  uint32_t stream[(STATES + 1) * N];
  int64_t next = N - (state->left - 1);
  int64_t end = N;
  for (int i = 0; i < N; i++) {
    stream[i] = state->words[i];
  }
  while (count) {
    memmove(stream, stream + end - N, N * sizeof *stream);
    next -= end - N;
    end = N + min(STATES, ceil_div(max(0, next + 2 * count - N), N)) * N;
    twist(stream, end - N);
    int64_t samples = min(count, (end - next) / 2);
    draw(stream + next, samples, threshold, mask);
    next += 2 * samples;
    mask += samples;
    count -= samples;
  }
  for (int i = 0; i < N; i++) {
    state->words[i] = stream[end - N + i];
  }
  state->next = next - (end - N);
  state->left = end - next + 1;
}
