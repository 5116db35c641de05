// The loop that runs a tape: each kernel in turn, with the addresses and the counts of this run.
#include "api/plan.h"
#include "arch/base.h"

int64_t KERNEL(run_calls)(const KernelCall *calls, int64_t count, int64_t *table, void *scratch,
                          int64_t scratch_bytes, int64_t threads) {
  table[0] = 0;
  for (int64_t done = 0; done < count; done++) {
    const KernelCall *call = calls + done;
    int64_t words[call->bytes / sizeof(int64_t)];
    memcpy(words, call->arguments, call->bytes);
    for (const Patch *patch = call->patches; patch < call->patches + call->patch_count; patch++) {
      int64_t word = (patch->slot < 0 ? (intptr_t)words : table[patch->slot]) + patch->offset;
      memcpy((char *)words + patch->place, &word, sizeof word);
    }
    if (call->size_thunk) {
      int64_t bytes = ((Thunk *)call->size_thunk)(call->size_of, words, 0, threads);
      if (bytes > scratch_bytes) {
        table[0] = bytes;
        return done;
      }
    }
    int64_t result = ((Thunk *)call->thunk)(call->kernel, words, scratch, threads);
    if (result < call->low || result > call->high) {
      return done;
    }
    table[call->slot] = result;
  }
  return count;
}
