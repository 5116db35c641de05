// The library links no OpenMP runtime, because a second pool of threads would compete with
// PyTorch's. Nor does it use `#pragma omp parallel`, which Clang compiles to calls that libgomp
// lacks. It is handed libgomp's entry points, which LLVM's and Intel's runtimes have too.
#include "arch/threads.h"

#include "api/arch.h"

// benchmarks/studies/balance.py builds with COUNT_WORK, and has the compiler report every basic
// block. The threads then run one after another, and none steals.
#ifdef COUNT_WORK
#define NEIGHBOURS 0
#endif

static struct {
  void (*parallel)(void (*function)(void *), void *data, unsigned threads, unsigned flags);
  int (*get_thread_num)(void);
  int (*get_num_threads)(void);
} openmp;

void nano_use_openmp(void *gomp_parallel, void *get_thread_num, void *get_num_threads) {
  openmp.parallel = gomp_parallel;
  openmp.get_thread_num = get_thread_num;
  openmp.get_num_threads = get_num_threads;
}

#ifdef COUNT_WORK
// In basic blocks, since the library was loaded.
__attribute__((visibility("default"))) struct {
  long all;
  long parallel;  // of those, inside parallel regions
  long busiest;   // of those, by each region's busiest thread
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
static long work_so_far(void) {
  return *(volatile long *)&nano_work.all;
}

void parallel_threads(ThreadBody *body, const void *args, long threads) {
  long busiest = 0;
  for (long thread = 0; thread < threads; thread++) {
    long before = work_so_far();
    body(args, thread);
    long work = work_so_far() - before;
    nano_work.parallel += work;
    busiest = max(busiest, work);
  }
  nano_work.busiest += busiest;
}
#else
typedef struct {
  ThreadBody *body;
  const void *args;
  long threads;
} Region;

// OpenMP may give a smaller team than was asked for.
static void run_region(void *data) {
  const Region *region = data;
  long team = openmp.get_num_threads();
  for (long thread = openmp.get_thread_num(); thread < region->threads; thread += team) {
    region->body(region->args, thread);
  }
}

void parallel_threads(ThreadBody *body, const void *args, long threads) {
  if (threads == 1) {
    body(args, 0);
  } else {
    openmp.parallel(run_region, &(Region){body, args, threads}, threads, 0);
  }
}
#endif

static long take(TaskQueue *queue, bool from_front) {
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

long queue_pop(TaskQueue *queue) {
  return take(queue, true);
}

bool next_task(TaskQueue *queues, long thread, long threads, long *visited, Task *task) {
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
  long threads;
} TaskLoop;

static void run_tasks(const void *args, long thread) {
  const TaskLoop *loop = args;
  long visited = 0;
  Task task;
  while (next_task(loop->queues, thread, loop->threads, &visited, &task)) {
    loop->body(loop->args, task.index, thread);
  }
}

void parallel_tasks(TaskBody *body, const void *args, long tasks, long threads) {
  TaskQueue queues[threads];
  for (long thread = 0; thread < threads; thread++) {
    Range own = split(tasks, thread, threads);
    queue_fill(queues + thread, own.begin, own.end);
  }
  parallel_threads(run_tasks, &(TaskLoop){body, args, queues, threads}, threads);
}

void split_by_cost(Cost *cost, const void *args, long items, long parts, long *cuts) {
  long total = 0;
  for (long item = 0; item < items; item++) {
    total += cost(args, item);
  }
  long part = 0;
  for (long item = 0, before = 0; item < items; item++) {
    long own = cost(args, item);
    while (part < parts && (2 * before + own) * parts >= 2 * total * part) {
      cuts[part++] = item;
    }
    before += own;
  }
  while (part <= parts) {
    cuts[part++] = items;
  }
}

void parallel_uneven_tasks(TaskBody *body, Cost *cost, const void *args, long tasks, long threads) {
  TaskQueue queues[threads];
  long cuts[threads + 1];
  split_by_cost(cost, args, tasks, threads, cuts);
  for (long thread = 0; thread < threads; thread++) {
    queue_fill(queues + thread, cuts[thread], cuts[thread + 1]);
  }
  parallel_threads(run_tasks, &(TaskLoop){body, args, queues, threads}, threads);
}
