// Parallel loops on PyTorch's OpenMP threads, and work stealing between them.
//
// Cores differ in speed, by design or by their neighbours. Each thread owns a range of tasks, so it
// meets the same memory from kernel to kernel. It takes them from the front, and a thread that is
// done steals from the back. No result may depend on which thread runs a task.
#pragma once

#include "arch/base.h"

// Whom a thread may steal from: looking at every queue would take too long.
enum {
  NEIGHBOURS = 3
};

typedef void ThreadBody(const void *args, long thread);
typedef void TaskBody(const void *args, long task, long thread);

// Calls `body` once for each thread in [0, threads).
void parallel_threads(ThreadBody *body, const void *args, long threads);

// Calls `body` once for each task in [0, tasks), with work stealing.
void parallel_tasks(TaskBody *body, const void *args, long tasks, long threads);

// What an item costs, in any unit, where rows are skipped or the like.
typedef long Cost(const void *args, long item);

// Cuts [0, items) into parts of equal cost. Part n goes from `cuts[n]` to `cuts[n + 1]`.
void split_by_cost(Cost *cost, const void *args, long items, long parts, long *cuts);

// As `parallel_tasks`, where each thread starts with an equal cost.
void parallel_uneven_tasks(TaskBody *body, Cost *cost, const void *args, long tasks, long threads);

enum {
  MOST_TASKS_PER_THREAD = 4
};

// How many tasks of about `size` to cut the work into: one, or equally many for each thread.
INLINE long tasks_for(long work, long size, long threads) {
  return work < 2 * size ? 1 : threads * max(1, min(MOST_TASKS_PER_THREAD, work / size / threads));
}

// The first task that is left is in the low half, and the end in the high half.
typedef struct {
  _Alignas(128) uint64_t range;
} TaskQueue;

INLINE void queue_fill(TaskQueue *queue, long begin, long end) {
  __atomic_store_n(&queue->range, (uint64_t)end << 32 | begin, __ATOMIC_RELEASE);
}

// The owner's next task, or -1 if there is none.
long queue_pop(TaskQueue *queue);

typedef struct {
  long owner;
  long index;
} Task;

// Takes the next task from the thread's own queue, or else steals one from a neighbour's.
// `visited` starts at 0, and counts the queues that were found empty.
bool next_task(TaskQueue *queues, long thread, long threads, long *visited, Task *task);
