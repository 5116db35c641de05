/* Zeroes the values whose mask byte is 0. A block that is zero there already is only read. */
#include "vectors.h"

#define BLOCK 2048

#define ZERO(word)                                                          \
  INLINE int zero_##word(word *values, const uint8_t *kept, long count) {   \
    word stray = 0;                                                         \
    _Pragma("omp simd reduction(|:stray)") for (long i = 0; i < count; i++) \
      stray |= values[i] & ((word)(kept[i] != 0) - 1);                      \
    if (!stray) return 0;                                                   \
    _Pragma("omp simd") for (long i = 0; i < count; i++)                    \
      values[i] &= -(word)(kept[i] != 0);                                   \
    return 1;                                                               \
  }

ZERO(uint16_t)
ZERO(uint32_t)
ZERO(uint64_t)

void zero(char *values, const uint8_t *kept, uint8_t *changed, long count, long width, long threads) {
  int found = 0;
#pragma omp parallel for schedule(static) num_threads(threads) reduction(| : found) if (count > 16 * BLOCK)
  for (long start = 0; start < count; start += BLOCK) {
    void *block = values + start * width;
    long size = least(BLOCK, count - start);
    found |= width == 2   ? zero_uint16_t(block, kept + start, size)
           : width == 4 ? zero_uint32_t(block, kept + start, size)
                        : zero_uint64_t(block, kept + start, size);
  }
  *changed = found;
}
