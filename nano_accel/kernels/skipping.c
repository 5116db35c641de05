/* A float32 matrix product that skips the zeros of its left factor, such as a ReLU leaves.
 *
 * The other values of `a` are listed once. A panel of `b` is copied into the first cache, and each
 * row of `a` adds up the lines of it that its list names. No sum is split between threads, so their
 * number does not change the result.
 */
#include "panels.h"

#define VECTORS 8 /* in a line of a panel: enough sums to keep the multipliers busy */
#define WIDE (VECTORS * LANES)
#define DEEP (6144 / WIDE) /* lines in a panel, of 24 KB */
#define TALL 512 /* rows that share a copy of a panel */

/* A value, and where its line is in a panel. */
typedef struct { float value; uint32_t line; } Entry;

INLINE int counts(float value) {
  uint32_t raw;
  memcpy(&raw, &value, sizeof raw);
  return raw << 1 != 0;
}

/* How many of a hundred values are not zero, judged from a few all over. */
int percent_set(const float *values, long count, long threads) {
  int found = 0;
  for (uint32_t n = 0; n < 500; n++) found += counts(values[(uint64_t)(n * 2654435761u) * count >> 32]);
  return found / 5;
}

/* Into rows that are `line` apart. It writes whole squares of vectors. */
static void copy(Matrix m, long rows, long columns, float *to, long line) {
  if (m.step == 1) {
    for (long i = 0; i < rows; i++)
      for (long j = 0; j < columns; j += LANES) store(to, i * line + j, load_some(m.data, i * m.row + j, columns - j, 0), 0);
    return;
  }
  for (long j = 0; j < columns; j += LANES)
    for (long i = 0; i < rows; i += LANES) {
      float edge[LANES * LANES], *square = element(m.data, j * m.step + i, 0);
      int is_whole = i + LANES <= rows && j + LANES <= columns;
      for (long c = 0; c < LANES && !is_whole; c++)
        store(edge, c * LANES, load_some(square, c * m.step, j + c < columns ? rows - i : 0, 0), 0);
      transpose_square(is_whole ? square : edge, is_whole ? m.step : LANES, to + i * line + j, line);
    }
}

/* Row i's list ends before entry `ends[i]`, where the next one begins. */
static void list(Matrix a, long rows, long deep, Entry *entries, int32_t *ends) {
  float values[16 * DEEP];
  for (long top = 0, count = 0; top < rows; top += 16) {
    copy(from(a, top, 0), least(16, rows - top), deep, values, DEEP);
    for (long i = 0; i < least(16, rows - top); ends[top + i++] = count)
      for (long k = 0; k < deep; k++) entries[count] = (Entry){values[i * DEEP + k], k * WIDE}, count += counts(values[i * DEEP + k]);
  }
}

static int is_finite(const float *panel, long deep) {
  bits found = {0};
  for (long at = 0; at < deep * WIDE; at += WIDE)
    UNROLL for (int v = 0; v < WIDE; v += LANES) found |= (bits)(load(panel, at + v, 0) * 0.0f);
  return !any(found << 1);
}

/* out = start + the listed lines of `panel`. `next` is fetched meanwhile. */
static __attribute__((noinline)) void add_lines(const Entry *entries, const int32_t *ends, long rows, const float *panel,
                                                const float *start, long start_row, float *out, long out_row, Ahead next) {
  const Entry *entry = entries;
  for (long i = 0; i < rows; i++, start += start_row, out += out_row) {
    vec sums[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = (vec){0};
    UNROLL for (int v = 0; v < WIDE; v += 16) __builtin_prefetch(start + v), __builtin_prefetch(out + 2 * out_row + v, 1);
    UNROLL for (int n = 0; n < 4; n++) fetch_line(&next);
    for (const Entry *end = entries + ends[i]; entry < end; entry++) {
      const float *line = panel + entry->line;
      __asm__("" : "+r"(line)); /* opaque, so that one register addresses all of it */
      UNROLL for (int v = 0; v < VECTORS; v++) sums[v] += entry->value * load(line, v * LANES, 0);
    }
    UNROLL for (int v = 0; v < VECTORS; v++) store(out, v * LANES, sums[v] + load(start, v * LANES, 0), 0);
  }
}

/* Gives 0 if `b` holds an infinity or a NaN. Zero times that is a NaN, which `out` then lacks. */
int multiply(void *left, long a_row, long a_step, void *right, long b_row, long b_step, float *bias, float *out,
             long rows, long depth, long width, Entry *entries, int32_t *ends, float *scratch, long threads) {
  Matrix a = {left, a_row, a_step}, b = {right, b_row, b_step};
  long slices = (depth + DEEP - 1) / DEEP, bands = (rows + TALL - 1) / TALL, panels = (width + WIDE - 1) / WIDE;
  int finite = 1;
#define IN_BAND(band) long top = cut(rows, 1, band, bands), tall = cut(rows, 1, band + 1, bands) - top
#define IN_SLICE(slice) long k = slice * DEEP, deep = least(DEEP, depth - k)
#define LISTS entries + top * depth + k * tall, ends + k / DEEP * rows + top
  PARALLEL for (long task = 0; task < bands * slices; task++) {
    IN_BAND(task / slices);
    IN_SLICE(task % slices);
    list(from(a, top, k), tall, deep, LISTS);
  }
  EACH_TASK(task, bands * panels) {
    IN_BAND(task / panels);
    long j = task % panels * WIDE, wide = least(WIDE, width - j);
    _Alignas(64) float panel[DEEP * WIDE], shift[WIDE];
    float *sums = scratch + part * TALL * WIDE;
    if (wide < WIDE) memset(panel, 0, sizeof panel);
    for (long v = 0; v < WIDE; v += LANES) store(shift, v, bias ? load_some(bias, j + v, wide - v, 0) : (vec){0}, 0);
    for (long slice = 0; slice < slices; slice++) {
      IN_SLICE(slice);
      int deeper = slice + 1 < slices, delivers = !deeper && wide == WIDE;
      copy(from(b, k, j), deep, wide, panel, WIDE);
      if (!is_finite(panel, deep)) __atomic_store_n(&finite, 0, __ATOMIC_RELAXED);
      Ahead next = deeper ? lines_of(from(b, k + deep, j), least(DEEP, depth - k - deep), wide)
                          : lines_of(from(b, 0, j + WIDE), least(DEEP, depth), least(WIDE, width - j - WIDE));
      add_lines(LISTS, tall, panel, slice ? sums : shift, slice ? WIDE : 0, delivers ? out + top * width + j : sums,
                delivers ? width : WIDE, next);
    }
    for (long i = 0; i < tall && wide < WIDE; i++) memcpy(out + (top + i) * width + j, sums + i * WIDE, wide * sizeof(float));
  }
  return finite;
}
