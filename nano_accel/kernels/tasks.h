/* Lets a thread that is done help a slower one. Cores differ, by design or by their neighbours.
 *
 * Each thread owns a run of tasks, so it meets the same memory from kernel to kernel. It takes them
 * from the front, and helpers from the back. No result may depend on who runs a task.
 * Include it after vectors.h.
 */
#define NEIGHBOURS 3 /* whom a thread may help: looking at every queue would take too long */

/* The first task that is left in the low half, and the end in the high half. */
typedef struct { _Alignas(128) uint64_t span; } Queue;

INLINE void offer(Queue *queue, long first, long end) {
  __atomic_store_n(&queue->span, (uint64_t)end << 32 | first, __ATOMIC_RELEASE);
}

/* -1 if there is none. */
INLINE long take(Queue *queue, int as_owner) {
  for (uint64_t span = __atomic_load_n(&queue->span, __ATOMIC_ACQUIRE); (uint32_t)span < span >> 32;)
    if (__atomic_compare_exchange_n(&queue->span, &span, as_owner ? span + 1 : span - (1ull << 32), 1,
                                    __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE))
      return as_owner ? (uint32_t)span : (span >> 32) - 1;
  return -1;
}

/* Inside thread `part`: its own tasks if `turn` starts at 0, and then what is left of others'. */
#define EACH_LEFT(task, owner, turn)                                                      \
  for (long later = turn, owner, task; later < least(threads, NEIGHBOURS + 1); later++)   \
    for (owner = (part + later) % threads; (task = take(queues + owner, !later)) >= 0;)

#define EACH_TASK(task, count)                                                            \
  Queue queues[threads];                                                                  \
  for (long part = 0; part < threads; part++)                                             \
    offer(queues + part, (count) * part / threads, (count) * (part + 1) / threads);       \
  PARALLEL for (long part = 0; part < threads; part++) EACH_LEFT(task, owner, 0)
