// Zeroes the pruned values of a tensor. A block in which they are zero already is only read.
#include "api/pointwise.h"
#include "arch/threads.h"

enum {
  BLOCK = 2048,
  SMALLEST_PARALLEL = 16 * BLOCK,
};

// Defines a function that masks one block, and gives whether it had to write.
// clang-format off
#define DEFINE_MASK_BLOCK(name, Word)                               \
  INLINE bool name(Word *values, const uint8_t *mask, int64_t count) { \
    Word stray = 0;                                                 \
    _Pragma("omp simd reduction(|:stray)")                          \
    for (int64_t i = 0; i < count; i++) {                              \
      stray |= values[i] & ((Word)(mask[i] != 0) - 1);              \
    }                                                               \
    if (!stray) {                                                   \
      return false;                                                 \
    }                                                               \
    _Pragma("omp simd")                                             \
    for (int64_t i = 0; i < count; i++) {                              \
      values[i] &= -(Word)(mask[i] != 0);                           \
    }                                                               \
    return true;                                                    \
  }
// clang-format on

DEFINE_MASK_BLOCK(mask_block_16, uint16_t)
DEFINE_MASK_BLOCK(mask_block_32, uint32_t)
DEFINE_MASK_BLOCK(mask_block_64, uint64_t)

typedef struct {
  char *values;
  const uint8_t *mask;
  int64_t count;
  int64_t item_size;
  bool *changed;
  int64_t threads;
} ApplyMask;

static void mask_thread(const void *args, int64_t thread) {
  ApplyMask a = *(const ApplyMask *)args;
  Range own = split_aligned(a.count, BLOCK, thread, a.threads);
  bool changed = false;
  for (int64_t start = own.begin; start < own.end; start += BLOCK) {
    void *block = a.values + start * a.item_size;
    int64_t size = min(BLOCK, own.end - start);
    if (a.item_size == 2) {
      changed |= mask_block_16(block, a.mask + start, size);
    } else if (a.item_size == 4) {
      changed |= mask_block_32(block, a.mask + start, size);
    } else {
      changed |= mask_block_64(block, a.mask + start, size);
    }
  }
  if (changed) {
    __atomic_store_n(a.changed, true, __ATOMIC_RELAXED);
  }
}

bool KERNEL(apply_mask)(void *values, const uint8_t *mask, int64_t count, int64_t item_size,
                        int64_t threads) {
  bool changed = false;
  ApplyMask a = {values, mask, count, item_size, &changed, count > SMALLEST_PARALLEL ? threads : 1};
  parallel_threads(mask_thread, &a, a.threads);
  return changed;
}
