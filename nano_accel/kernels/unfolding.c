/* Convolutions of any size and stride as matrix products. Each thread unfolds a few windows at a
 * time into rows that stay in its cache. Filters are [out][size][size][in]. */
#include "panels.h"
#include "windows.h"

/* Windows are numbered through the whole batch. `chunk` of them are unfolded at once. */
#define EACH_WINDOW(first, count)                                                                   \
  for (long n = 0, image = (first) / w.columns / w.rows, row = (first) / w.columns % w.rows,        \
            column = (first) % w.columns;                                                           \
       n < count; n++, column++, row += column == w.columns, column *= column != w.columns,         \
            image += row == w.rows, row *= row != w.rows)

static void unfold(const void *input, Windows w, long first, long count, void *unfolded) {
  long bytes = w.in * (w.bf16 ? 2 : 4), line = w.size * bytes;
  EACH_WINDOW(first, count) {
    Window at = window_at(w, image, row, column);
    char *to = (char *)unfolded + n * w.size * line;
    if (at.bottom - at.top < w.size || at.right - at.left < w.size) memset(to, 0, w.size * line);
    for (long i = at.top; i < at.bottom && at.left < at.right; i++)
      memcpy(to + i * line + at.left * bytes, (char *)input + (at.corner + i * w.width + at.left) * bytes,
             (at.right - at.left) * bytes);
  }
}

/* The lines of pixels under these windows. */
INLINE Ahead under(const void *input, Windows w, long first, long count) {
  long line = w.width * w.in * (w.bf16 ? 2 : 4), row = first / w.columns;
  long top = row / w.rows * w.height + row % w.rows * w.stride;
  return (Ahead){(char *)input + top * line, 0, line, line * (w.size == 1 ? w.stride : 1),
                 (count / w.columns + 1) * (w.size == 1 ? 1 : w.stride)};
}

/* Adds each row to the pixels of its window. `sums` begins at the image `base`. */
static void fold(const float *unfolded, Windows w, long first, long count, float *sums, long base) {
  EACH_WINDOW(first, count) {
    Window at = window_at(w, image - base, row, column);
    for (long i = at.top; i < at.bottom; i++) {
      const float *own = unfolded + (n * w.size + i) * w.size * w.in;
      float *to = sums + (at.corner + i * w.width) * w.in;
      for (long c = at.left * w.in; c < at.right * w.in; c += LANES)
        store(to, c, load(to, c, 0) + load(own, c, 0), 0);
    }
  }
}

/* A thread's `room` floats: SCRATCH, then chunk * depth for the rows, then its sums. */
#define ROOM long chunk, float *scratch, long room, long threads

void convolve(const void *input, void *filters, long filters_bf16, float *bias, void *output, WINDOWS, ROOM) {
  Windows w = THE_WINDOWS;
  long depth = size * size * in, all = count * rows * columns;
  PARALLEL for (long part = 0; part < threads; part++) {
    float *own = scratch + part * room, *unfolded = own + SCRATCH;
    for (long first = all * part / threads, last = all * (part + 1) / threads; first < last; first += chunk) {
      long some = least(chunk, last - first);
      unfold(input, w, first, some, unfolded);
      multiply_alone((Matrix){unfolded, depth, 1, bf16}, (Matrix){filters, 1, depth, filters_bf16}, some,
                     depth, out, bf16, (Matrix){bias, 0, 1}, (Matrix){unfolded + chunk * depth, out, 1},
                     from((Matrix){output, out, 1, bf16}, first, 0), own, under(input, w, first + some, some), 0, 0);
    }
  }
}

/* The input's gradient. A thread sums up `group` images at a time. */
void scatter(void *gradient, void *filters, long filters_bf16, void *to_input, long group, WINDOWS, ROOM) {
  Windows w = THE_WINDOWS;
  long depth = size * size * in, each = rows * columns, values = height * width * in;
  PARALLEL for (long part = 0; part < threads; part++) {
    float *own = scratch + part * room, *sums = own + SCRATCH + chunk * depth;
    Matrix unfolded = {own + SCRATCH, depth, 1};
    for (long base = count * part / threads, end = count * (part + 1) / threads; base < end; base += group) {
      long images = least(group, end - base), last = (base + images) * each;
      memset(sums, 0, images * values * sizeof(float));
      for (long first = base * each; first < last; first += chunk) {
        long some = least(chunk, last - first);
        Ahead results = {element(to_input, base * values, bf16), 0, images * values * (bf16 ? 2 : 4), 0, first + some == last};
        multiply_alone(from((Matrix){gradient, out, 1, bf16}, first, 0), (Matrix){filters, depth, 1, filters_bf16},
                       some, out, depth, bf16, (Matrix){0}, unfolded, unfolded, own, results, 0, 0);
        fold(unfolded.data, w, first, some, sums, base);
      }
      for (long i = 0; i < images * values; i += LANES) store(to_input, base * values + i, load(sums, i, 0), bf16);
    }
  }
}

/* Fills `sums`, [threads][size][size][in][out], with each thread's part of the filters' gradient. */
void correlate(const void *input, void *gradient, float *sums, WINDOWS, ROOM) {
  Windows w = THE_WINDOWS;
  long depth = size * size * in, all = count * rows * columns;
  PARALLEL for (long part = 0; part < threads; part++) {
    float *own = scratch + part * room, *unfolded = own + SCRATCH;
    Matrix total = {sums + part * depth * out, out, 1};
    memset(total.data, 0, depth * out * sizeof(float));
    for (long first = all * part / threads, last = all * (part + 1) / threads; first < last; first += chunk) {
      long some = least(chunk, last - first);
      unfold(input, w, first, some, unfolded);
      multiply_alone((Matrix){unfolded, 1, depth, bf16}, from((Matrix){gradient, out, 1, bf16}, first, 0), depth,
                     some, out, bf16, total, total, total, own, under(input, w, first + some, some), 0, 0);
    }
  }
}
