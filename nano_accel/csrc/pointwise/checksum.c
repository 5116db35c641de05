// A 64-bit checksum at the speed of memory. In a block, each word is multiplied by a random odd
// key, so a change to one word always shows. Each block's sum is then mixed with its position.
#include "api/pointwise.h"
#include "arch/threads.h"

enum {
  BLOCK_WORDS = 512,
  BLOCK_BYTES = BLOCK_WORDS * sizeof(uint32_t),
  TASK_BLOCKS = 64,
};

typedef uint32_t Word __attribute__((aligned(1), may_alias));

typedef struct {
  const char *data;
  int64_t blocks;
  int64_t tasks;
  uint64_t *total;
  uint32_t keys[BLOCK_WORDS];
} Checksum;

// One to one: each step can be undone.
INLINE uint64_t mix(uint64_t x) {
  for (int round = 0; round < 3; round++) {
    x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
  }
  return x ^ x >> 32;
}

INLINE uint64_t block_sum(const Word *words, const uint32_t *keys, int64_t position) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < BLOCK_WORDS; i++) {
    sum += (uint64_t)words[i] * keys[i];
  }
  return mix(sum + mix(position + 1));
}

static void sum_task(const void *args, int64_t task, int64_t thread) {
  const Checksum *c = args;
  Range blocks = split(c->blocks, task, c->tasks);
  uint64_t sum = 0;
  for (int64_t n = blocks.begin; n < blocks.end; n++) {
    sum += block_sum((const Word *)(c->data + n * BLOCK_BYTES), c->keys, n);
  }
  __atomic_fetch_add(c->total, sum, __ATOMIC_RELAXED);
}

int64_t KERNEL(checksum)(const void *data, int64_t bytes, int64_t threads) {
  int64_t blocks = bytes / BLOCK_BYTES;
  uint64_t total = 0;
  Checksum c = {data, blocks, tasks_for(blocks, TASK_BLOCKS, threads), &total};
  for (int64_t i = 0; i < BLOCK_WORDS; i++) {
    c.keys[i] = mix(i + 1) | 1;
  }
  parallel_tasks(sum_task, &c, c.tasks, threads);
  uint32_t rest[BLOCK_WORDS] = {0};
  memcpy(rest, c.data + blocks * BLOCK_BYTES, bytes % BLOCK_BYTES);
  return total + block_sum(rest, c.keys, blocks);
}
