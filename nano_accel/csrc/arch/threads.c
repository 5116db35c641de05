// The library links no OpenMP runtime, because a second pool of threads would compete with
// PyTorch's. Nor does it use `#pragma omp parallel`, which each compiler turns into calls of its
// own runtime. It is handed the entry points of the one that PyTorch has.
#include "arch/threads.h"

#include "api/arch.h"

// benchmarks/studies/balance.py builds with COUNT_WORK, and has the compiler report every basic
// block. The threads then run one after another, and none steals.
#ifdef COUNT_WORK
#define NEIGHBOURS 0
#endif

static OpenMp openmp;

void nano_use_openmp(OpenMp functions) {
  openmp = functions;
}

#ifdef COUNT_WORK
// In basic blocks, since the library was loaded.
__attribute__((visibility("default"))) struct {
  int64_t all;
  int64_t parallel;  // of those, inside parallel regions
  int64_t busiest;   // of those, by each region's busiest thread
} nano_work;

#ifdef __clang__
__attribute__((no_sanitize("coverage")))
#else
__attribute__((no_sanitize_coverage))
#endif
void __sanitizer_cov_trace_pc(void) {
  nano_work.all++;
}

// To the compiler the reports change nothing, so it would reuse an earlier count.
static int64_t work_so_far(void) {
  return *(volatile int64_t *)&nano_work.all;
}

void parallel_threads(ThreadBody *body, const void *args, int64_t threads) {
  int64_t busiest = 0;
  for (int64_t thread = 0; thread < threads; thread++) {
    int64_t before = work_so_far();
    body(args, thread);
    int64_t work = work_so_far() - before;
    nano_work.parallel += work;
    busiest = max(busiest, work);
  }
  nano_work.busiest += busiest;
}
#else
typedef struct {
  ThreadBody *body;
  const void *args;
  int64_t threads;
} Region;

// OpenMP may give a smaller team than was asked for.
static void run_region(void *data) {
  const Region *region = data;
  int64_t team = ((int (*)(void))openmp.get_num_threads)();
  int64_t first = ((int (*)(void))openmp.get_thread_num)();
  for (int64_t thread = first; thread < region->threads; thread += team) {
    region->body(region->args, thread);
  }
}

static void run_microtask(int32_t *global_thread, int32_t *bound_thread, void *data) {
  run_region(data);
}

static void fork_team(Region *region) {
  static struct {
    int32_t words[4];
    const char *source;
  } place = {{0, 2}, ";unknown;unknown;0;0;;"};  // `ident_t`, as a compiler would fill it
  int32_t caller = ((int32_t (*)(void *))openmp.global_thread_num)(&place);
  ((void (*)(void *, int32_t, int32_t))openmp.push_num_threads)(&place, caller, region->threads);
  ((void (*)(void *, int32_t, void *, ...))openmp.fork_call)(&place, 1, run_microtask, region);
}

void parallel_threads(ThreadBody *body, const void *args, int64_t threads) {
  Region region = {body, args, threads};
  if (threads == 1) {
    body(args, 0);
  } else if (openmp.gomp_parallel) {
    ((void (*)(void *, void *, unsigned, unsigned))openmp.gomp_parallel)(run_region, &region,
                                                                         threads, 0);
  } else {
    fork_team(&region);
  }
}
#endif

static int64_t take(TaskQueue *queue, bool from_front) {
  uint64_t range = __atomic_load_n(&queue->range, __ATOMIC_ACQUIRE);
  while ((uint32_t)range < range >> 32) {
    uint64_t rest = from_front ? range + 1 : range - (1ull << 32);
    if (__atomic_compare_exchange_n(&queue->range, &range, rest, true, __ATOMIC_ACQUIRE,
                                    __ATOMIC_ACQUIRE)) {
      return from_front ? (uint32_t)range : (range >> 32) - 1;
    }
  }
  return -1;
}

int64_t queue_pop(TaskQueue *queue) {
  return take(queue, true);
}

bool next_task(TaskQueue *queues, int64_t thread, int64_t threads, int64_t *visited, Task *task) {
  for (; *visited < min(threads, NEIGHBOURS + 1); ++*visited) {
    task->owner = (thread + *visited) % threads;
    task->index = take(queues + task->owner, task->owner == thread);
    if (task->index >= 0) {
      return true;
    }
  }
  return false;
}

typedef struct {
  TaskBody *body;
  const void *args;
  TaskQueue *queues;
  int64_t threads;
} TaskLoop;

static void run_tasks(const void *args, int64_t thread) {
  const TaskLoop *loop = args;
  int64_t visited = 0;
  Task task;
  while (next_task(loop->queues, thread, loop->threads, &visited, &task)) {
    loop->body(loop->args, task.index, thread);
  }
}

void parallel_tasks(TaskBody *body, const void *args, int64_t tasks, int64_t threads) {
  TaskQueue queues[threads];
  for (int64_t thread = 0; thread < threads; thread++) {
    Range own = split(tasks, thread, threads);
    queue_fill(queues + thread, own.begin, own.end);
  }
  parallel_threads(run_tasks, &(TaskLoop){body, args, queues, threads}, threads);
}

void split_by_cost(Cost *cost, const void *args, int64_t items, int64_t parts, int64_t *cuts) {
  int64_t total = 0;
  for (int64_t item = 0; item < items; item++) {
    total += cost(args, item);
  }
  int64_t part = 0;
  for (int64_t item = 0, before = 0; item < items; item++) {
    int64_t own = cost(args, item);
    while (part < parts && (2 * before + own) * parts >= 2 * total * part) {
      cuts[part++] = item;
    }
    before += own;
  }
  while (part <= parts) {
    cuts[part++] = items;
  }
}

void parallel_uneven_tasks(TaskBody *body, Cost *cost, const void *args, int64_t tasks,
                           int64_t threads) {
  TaskQueue queues[threads];
  int64_t cuts[threads + 1];
  split_by_cost(cost, args, tasks, threads, cuts);
  for (int64_t thread = 0; thread < threads; thread++) {
    queue_fill(queues + thread, cuts[thread], cuts[thread + 1]);
  }
  parallel_threads(run_tasks, &(TaskLoop){body, args, queues, threads}, threads);
}
