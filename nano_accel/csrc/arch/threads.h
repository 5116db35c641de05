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

typedef void ThreadBody(const void *args, int64_t thread);
typedef void TaskBody(const void *args, int64_t task, int64_t thread);

// Calls `body` once for each thread in [0, threads).
void parallel_threads(ThreadBody *body, const void *args, int64_t threads);

// Calls `body` once for each task in [0, tasks), with work stealing.
void parallel_tasks(TaskBody *body, const void *args, int64_t tasks, int64_t threads);

// What an item costs, in any unit, where rows are skipped or the like.
typedef int64_t Cost(const void *args, int64_t item);

// Cuts [0, items) into parts of equal cost. Part n goes from `cuts[n]` to `cuts[n + 1]`.
void split_by_cost(Cost *cost, const void *args, int64_t items, int64_t parts, int64_t *cuts);

// As `parallel_tasks`, where each thread starts with an equal cost.
void parallel_uneven_tasks(TaskBody *body, Cost *cost, const void *args, int64_t tasks,
                           int64_t threads);

enum {
  MOST_TASKS_PER_THREAD = 4
};

// How many tasks of about `size` to cut the work into: one, or equally many for each thread.
INLINE int64_t tasks_for(int64_t work, int64_t size, int64_t threads) {
  return work < 2 * size ? 1 : threads * max(1, min(MOST_TASKS_PER_THREAD, work / size / threads));
}

// The first task that is left is in the low half, and the end in the high half.
typedef struct {
  _Alignas(128) uint64_t range;
} TaskQueue;

INLINE void queue_fill(TaskQueue *queue, int64_t begin, int64_t end) {
  __atomic_store_n(&queue->range, (uint64_t)end << 32 | begin, __ATOMIC_RELEASE);
}

// The owner's next task, or -1 if there is none.
int64_t queue_pop(TaskQueue *queue);

typedef struct {
  int64_t owner;
  int64_t index;
} Task;

// Takes the next task from the thread's own queue, or else steals one from a neighbour's.
// `visited` starts at 0, and counts the queues that were found empty.
bool next_task(TaskQueue *queues, int64_t thread, int64_t threads, int64_t *visited, Task *task);
