/* 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144.
 *
 * Images are NHWC, with channel counts that 16 divides. Each thread takes a block of 4x4 tiles
 * through all three stages while it is in cache: transform, 36 matrix products, transform back.
 * The interpolation points are 0, +-P, +-Q and infinity, which round less than 1 and 2 do.
 *
 * A tile's rounding reaches all its results, also those that a direct sum leaves exactly 0. ReLU
 * and Adam tell 0 from noise, so an output within the noise is summed again directly, and such a
 * filter gradient is set to 0 unless a term of it is found. The kernels give up on a NaN or an
 * infinity, which would spread likewise, and where too many outputs are within the noise.
 */
#include "products.h"
#include "tasks.h"

#define P 0.625f
#define Q 1.5f
#define LARGE (1 << 15) /* floats in a plane of filters */
#define GAP 16 /* between planes, or all 36 would compete for one cache set */
#define SLICE 64 /* channels in one running sum, whose rounding the transform back magnifies */
/* The bound on a result's rounding error, squared, as a share of its terms' sum of squares. */
#define NOISE 0x1p-38f
#define PROBES 64 /* pixels that are searched for a term of a filter gradient within the noise */
#define OUTPUTS_PER_DIRECT_SUM 512 /* each costs about as much as 100 outputs */

/* Opaque, or GCC keeps 36 offsets on the stack. */
#define STEP(pointer, by) ({ pointer += by; __asm__("" : "+r"(pointer)); })

typedef struct { void *data; long height, width, channels, bf16; } Images;
typedef struct { long image, top, left; } Tile;

INLINE Tile tile_at(long index, Images out) {
  long across = (out.width + 3) / 4, down = (out.height + 3) / 4;
  return (Tile){index / across / down, index / across % down * 4, index % across * 4};
}

/* The pixels of a square of `side` from the tile's corner. Those outside the image are `spare`. */
INLINE void locate(Images x, Tile t, int side, void *spare, void **pixels) {
  long bytes = x.channels * (x.bf16 ? 2 : 4);
  char *corner = (char *)x.data + ((t.image * x.height + t.top) * x.width + t.left) * bytes;
  UNROLL for (int i = 0; i < side; i++) UNROLL for (int j = 0; j < side; j++) {
    int holds = (unsigned long)(t.top + i) < (unsigned long)x.height &&
                (unsigned long)(t.left + j) < (unsigned long)x.width;
    pixels[i * side + j] = holds ? corner + (i * x.width + j) * bytes : spare;
  }
}

/* Each transform is one of these along the rows, and again along the columns. */
INLINE void of_input(const vec *d, long step, vec *r) {
  vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  vec even_p = d4 - Q * Q * d2, odd_p = d3 - Q * Q * d1;
  vec even_q = d4 - P * P * d2, odd_q = d3 - P * P * d1;
  r[0] = even_p - P * P * (d2 - Q * Q * d0);
  r[1] = even_p + P * odd_p, r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q, r[4] = even_q - Q * odd_q;
  r[5] = d[5 * step] - Q * Q * d3 - P * P * odd_p;
}

INLINE void of_outputs(const vec *g, long step, vec *r) {
  vec g0 = g[0], g1 = g[step], g2 = g[2 * step], g3 = g[3 * step];
  vec even_p = g0 + P * P * g2, odd_p = g1 + P * P * g3;
  vec even_q = g0 + Q * Q * g2, odd_q = g1 + Q * Q * g3;
  r[0] = g0;
  r[1] = even_p + P * odd_p, r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q, r[4] = even_q - Q * odd_q;
  r[5] = g3;
}

INLINE void to_output(const vec *m, long step, vec *y) {
  vec even_p = m[step] + m[2 * step], odd_p = m[step] - m[2 * step];
  vec even_q = m[3 * step] + m[4 * step], odd_q = m[3 * step] - m[4 * step];
  y[0] = m[0] + even_p + even_q;
  y[1] = P * odd_p + Q * odd_q;
  y[2] = P * P * even_p + Q * Q * even_q;
  y[3] = m[5 * step] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

/* One over the product of a point's distances to the others. */
#define AT_0 (1 / (P * P * Q * Q))
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))

INLINE void of_taps(const vec *g, long step, vec *r) {
  vec even_p = AT_P * (g[0] + P * P * g[2 * step]), even_q = AT_Q * (g[0] + Q * Q * g[2 * step]);
  r[0] = AT_0 * g[0];
  r[1] = even_p + AT_P * P * g[step], r[2] = even_p - AT_P * P * g[step];
  r[3] = even_q + AT_Q * Q * g[step], r[4] = even_q - AT_Q * Q * g[step];
  r[5] = g[2 * step];
}

INLINE void to_taps(const vec *m, long step, vec *g) {
  vec even_p = AT_P * (m[step] + m[2 * step]), even_q = AT_Q * (m[3 * step] + m[4 * step]);
  g[0] = AT_0 * m[0] + even_p + even_q;
  g[1] = AT_P * P * (m[step] - m[2 * step]) + AT_Q * Q * (m[3 * step] - m[4 * step]);
  g[2] = m[5 * step] + P * P * even_p + Q * Q * even_q;
}

/* Spreads a square of 6 inputs, 4 outputs or 3 taps over the 36 planes. */
INLINE void spread_as(void *const *pixels, long channels, float *planes, long plane, int side, long bf16) {
  for (long c = 0; c < channels; c += LANES) {
    vec line[6], half[36];
    UNROLL for (int i = 0; i < side; i++) {
      UNROLL for (int j = 0; j < side; j++) line[j] = load(pixels[i * side + j], c, bf16);
      (side == 6 ? of_input : side == 4 ? of_outputs : of_taps)(line, 1, half + 6 * i);
    }
    float *to = planes + c;
    UNROLL for (int j = 0; j < 6; j++) {
      (side == 6 ? of_input : side == 4 ? of_outputs : of_taps)(half + j, 6, line);
      UNROLL for (int i = 0; i < 6; i++) store(to, 0, line[i], 0), STEP(to, plane);
    }
  }
}

/* The way back for one vector of channels, to 4x4 outputs or 3x3 taps. Gives the square of the bound
 * on their rounding. The last planes hold nothing unless the square `is_tall`, or `is_wide`. */
INLINE vec collect_as(const float *from, long plane, int side, int is_tall, int is_wide, vec *results) {
  vec line[6], half[24], energy = {0};
  /* The largest factor of the planes at +-Q, beside the others', which are near 1. */
  const float at_q = side == 4 ? Q * Q * Q : AT_Q * Q * Q;
  UNROLL for (int j = 0; j < 6; j++) {
    UNROLL for (int i = 0; i < 6; i++) line[i] = load(from, 0, 0), STEP(from, plane);
    vec column = (line[3] * line[3] + line[4] * line[4]) * (at_q * at_q);
    UNROLL for (int i = 0; i < 3; i++) column += line[i] * line[i];
    if (is_tall) column += line[5] * line[5];
    if (j < 5 || is_wide) energy += column * (j == 3 || j == 4 ? at_q * at_q : 1);
    (side == 4 ? to_output : to_taps)(line, 1, half + side * j);
  }
  UNROLL for (int i = 0; i < side; i++) (side == 4 ? to_output : to_taps)(half + i, side, results + i * side);
  return energy * NOISE;
}

INLINE ints is_not_finite(vec value) { return (0x7f7fffff - ((ints)value & 0x7fffffff)) >> 31; }

/* Tap t between channel c of x and channel o of y is at data[t * tap + c * in + o * out]. */
typedef struct { const float *data; long tap, in, out; } Taps;

/* `allowance` is how many more outputs may be summed directly. Below 0, the kernel has given up. */
typedef struct { Images x, y, other; const float *filters, *bias; long padding; Taps taps; long *allowance; } Layer;

INLINE int has_given_up(const Layer *l) { return __atomic_load_n(l->allowance, __ATOMIC_RELAXED) < 0; }

/* One thread's 36 planes for a block of each side, with a row to spare. `zeros` and `waste` stand
 * in for the pixels outside an image. */
typedef struct { long x_plane, y_plane; float *zeros, *waste, *xs, *ys; } Share;

INLINE Share share_of(Images x, Images y, long block, float *own) {
  long both = x.channels + y.channels;
  long x_plane = (block + 1) * x.channels + GAP, y_plane = (block + 1) * y.channels + GAP;
  memset(own, 0, both * sizeof(float));
  return (Share){x_plane, y_plane, own, own + both, own + 2 * both, own + 2 * both + 36 * x_plane};
}

INLINE void spread(Images x, Tile t, Share s, float *planes, long plane, int side) {
  void *pixels[36];
  locate(x, t, side, s.zeros, pixels);
  x.bf16 ? spread_as(pixels, x.channels, planes, plane, side, 1)
         : spread_as(pixels, x.channels, planes, plane, side, 0);
}

/* Each apart from its caller, which would otherwise take seconds to compile. */
#define APART static __attribute__((noinline)) void

APART spread_input(Images x, Tile t, const Share *s, float *planes) { spread(x, t, *s, planes, s->x_plane, 6); }

APART spread_outputs(Images y, Tile t, const Share *s, float *planes) { spread(y, t, *s, planes, s->y_plane, 4); }

APART filter(const float *xs, const float *filters, long tiles, long in, long out, float *ys, Ahead *ahead) {
  Ahead next = *ahead;
  for (long c = 0; c < in; c += SLICE)
    product((Factors){xs + c, {filters + 16 * c}, in, 1, 16, least(SLICE, in - c), 0, &next}, 16 * in, tiles, ys, out, c > 0);
  *ahead = next;
}

APART correlate(const float *xs, const float *ys, long tiles, long in, long out, float *sums, int adds, Ahead *ahead) {
  Ahead next = *ahead;
  product((Factors){xs, {ys}, 1, in, out, tiles, 0, &next}, 16, in, sums, out, adds);
  *ahead = next;
}

/* The 6x6 input pixels under a tile. Those that are all zeros are null. */
APART find_inputs(const Layer *l, Tile t, void **inputs) {
  locate(l->x, (Tile){t.image, t.top - l->padding, t.left - l->padding}, 6, 0, inputs);
  for (int p = 0; p < 36; p++) {
    long c = 0;
    while (inputs[p] && c < l->x.channels && !any((bits)load(inputs[p], c, l->x.bf16) << 1)) c += LANES;
    if (c == l->x.channels) inputs[p] = 0;
  }
}

/* Replaces the `noisy` lanes of one output, from channel `o` on. `window` is in `find_inputs`. */
APART sum_directly(const Layer *l, void *const *window, long o, ints noisy, vec *output) {
  for (int lane = 0; lane < LANES; lane++) {
    if (!noisy[lane]) continue;
    double sum = 0;
    int is_empty = 1;
    for (int t = 0; t < 9; t++) {
      const void *pixel = window[t / 3 * 6 + t % 3];
      const float *taps = l->taps.data + t * l->taps.tap + (o + lane) * l->taps.out;
      for (long c = 0; pixel && c < l->x.channels; c += LANES) {
        vec values = load(pixel, c, l->x.bf16);
        for (int k = 0; k < LANES; k++) sum += (double)values[k] * taps[(c + k) * l->taps.in];
        is_empty = 0;
      }
    }
    if (is_empty) {
      *output = (vec){0};
      return;
    }
    (*output)[lane] = sum;
    __atomic_fetch_sub(l->allowance, 1, __ATOMIC_RELAXED);
  }
}

INLINE void collect_tile(const Layer *l, Tile t, Share s, const float *planes, long bf16) {
  void *pixels[16], *inputs[36];
  long rows = l->y.height - t.top, columns = l->y.width - t.left;
  int has_inputs = 0;
  locate(l->y, t, 4, s.waste, pixels);
  for (long c = 0; c < l->y.channels; c += LANES) {
    vec outputs[16], shift = l->bias ? load(l->bias, c, 0) : (vec){0};
    vec noise = collect_as(planes + c, s.y_plane, 4, rows >= 4, columns >= 4, outputs);
    ints suspect = is_not_finite(noise);
    UNROLL for (int p = 0; p < 16; p++) {
      store(pixels[p], c, outputs[p] + shift, bf16);
      if (p / 4 < rows && p % 4 < columns) suspect |= outputs[p] * outputs[p] < noise;
    }
    if (__builtin_expect(!any((bits)suspect), 1)) continue;
    if (any((bits)is_not_finite(noise))) __atomic_store_n(l->allowance, -1, __ATOMIC_RELAXED);
    if (has_given_up(l)) return;
    if (!has_inputs++) find_inputs(l, t, inputs);
    for (int p = 0; p < 16; p++) {
      ints noisy = outputs[p] * outputs[p] < noise;
      if (p / 4 >= rows || p % 4 >= columns || !any((bits)noisy)) continue;
      sum_directly(l, inputs + p / 4 * 6 + p % 4, c, noisy, outputs + p);
      store(pixels[p], c, outputs[p] + shift, bf16);
    }
  }
}

APART collect(const Layer *l, Tile t, const Share *s, const float *planes) {
  l->y.bf16 ? collect_tile(l, t, *s, planes, 1) : collect_tile(l, t, *s, planes, 0);
}

/* The rows of pixels that these tiles lie in. */
INLINE Ahead rows_under(Images x, Images y, long first, long tiles) {
  Tile from = tile_at(first, y), to = tile_at(first + tiles - 1, y);
  long line = x.width * x.channels * (x.bf16 ? 2 : 4), top = from.image * x.height + from.top;
  return (Ahead){(char *)x.data + top * line, 0, line, line, x.data ? to.image * x.height + to.top + 5 - top : 0};
}

#define ALL_OF(plane, wanted) &(Ahead){(const char *)plane, 0, in * out * sizeof(float), 0, wanted}

/* Only a tile's fourth column needs the last six planes, and only its fourth row every sixth plane.
 * So a block's tiles are put in this order, in which those that need a plane follow each other. */
enum { WIDE, WHOLE, TALL, CORNER, KINDS };

INLINE int kind_of(Tile t, Images y) {
  int is_wide = t.left + 4 <= y.width, is_tall = t.top + 4 <= y.height;
  return is_wide ? (is_tall ? WHOLE : WIDE) : is_tall ? TALL : CORNER;
}

/* Takes the tiles from `start` through all the stages: to y if it `filters`, and to `sums` if given. */
APART convolve_block(const Layer *l, Share s, long start, long tiles, int filters, float *sums, int adds) {
  long in = l->x.channels, out = l->y.channels, plane = in * out + GAP, places[tiles], begins[KINDS + 2] = {0};
  Tile all[tiles];
  if (has_given_up(l)) return;
  for (long t = 0; t < tiles; t++) all[t] = tile_at(start + t, l->y), begins[kind_of(all[t], l->y) + 2]++;
  for (int kind = 2; kind <= KINDS; kind++) begins[kind] += begins[kind - 1];
  for (long t = 0; t < tiles; t++) {
    Tile at = all[t];
    long place = places[t] = begins[kind_of(at, l->y) + 1]++;
    spread_input(l->x, (Tile){at.image, at.top - l->padding, at.left - l->padding}, &s, s.xs + place * in);
    if (sums) spread_outputs(l->other, at, &s, s.ys + place * out);
  }
  /* The products fetch the pixels that come next, or where a plane is larger, the next plane. */
  Ahead pixels[] = {rows_under(l->y, l->y, start, tiles), rows_under(l->x, l->y, start + tiles, tiles),
                    rows_under(l->other, l->y, start + tiles, tiles)}, *next = pixels;
  for (int p = 0, is_large = in * out >= LARGE; p < 36; p++) {
    long first = begins[p % 6 == 5 ? WHOLE : WIDE], count = begins[p >= 30 ? TALL : p % 6 == 5 ? CORNER : KINDS] - first;
    float *xs = s.xs + p * s.x_plane + first * in, *ys = s.ys + p * s.y_plane + first * out;
    const float *own = l->filters + p * plane, *later = (sums ? sums : l->filters) + (p + 1) * plane;
    while (!next->runs && next < pixels + 2) next++;
    if (sums) correlate(xs, ys, count, in, out, sums + p * plane, adds, is_large ? ALL_OF(own, filters) : next);
    if (count % 2) memset(xs + count * in, 0, in * sizeof(float));
    if (filters) filter(xs, own, count + count % 2, in, out, ys, is_large ? ALL_OF(later, 1) : next);
  }
  for (long t = 0; t < tiles && filters; t++) collect(l, all[t], &s, s.ys + places[t] * out);
}

/* `taps` is [out][in][3][3], and `filters` becomes 36 planes of [out / 16][in][16]. For backward
 * they are [in / 16][out][16], of the filters turned by half a circle. */
void prepare(float *taps, float *filters, long in, long out, long backward, long threads) {
  PARALLEL for (long square = 0; square < in * out / LANES / LANES; square++) {
    long o = square / (in / LANES) * LANES, c = square % (in / LANES) * LANES;
    float by_input[9 * LANES][LANES], by_output[9][LANES][LANES], *first = taps + (o * in + c) * 9;
    for (int n = 0; n < 9 * LANES; n += LANES) transpose_square(first + n, 9 * in, by_input[n], LANES);
    for (int t = 0; t < 9 && backward; t++) transpose_square(by_input[t], 9 * LANES, by_output[t][0], LANES);
    for (long r = 0; r < LANES; r++) {
      void *pixels[9];
      for (int t = 0; t < 9; t++) pixels[t] = backward ? by_output[8 - t][r] : by_input[r * 9 + t];
      long at = backward ? (c / 16 * out + o + r) * 16 + c % 16 : (o / 16 * in + c + r) * 16 + o % 16;
      spread_as(pixels, LANES, filters + at, in * out + GAP, 3, 0);
    }
  }
}

/* Convolves x into y, if y has data. The backward is the same, from the output's gradient to the
 * input's. It is also given the forward's input as `other`, and fills `sums` with each thread's
 * 36 planes of the filters' gradient, for which it needs no second transform of x.
 * `scratch` has `room` floats for each thread. Gives 0 if it has given up. */
int convolve(void *input, const float *filters, const float *bias, void *output, void *other, float *sums,
              const float *taps, long backward, long count, long height, long width, long in, long out, long padding, long bf16,
              long block, float *scratch, long room, long threads) {
  Images x = {input, height, width, in, bf16};
  Images y = {output, height + 2 * padding - 2, width + 2 * padding - 2, out, bf16};
  long allowance = 64 + count * y.height * y.width * out / OUTPUTS_PER_DIRECT_SUM;
  Taps direct = backward ? (Taps){taps + 8, -1, 9 * out, 9} : (Taps){taps, 1, 9, 9 * in};
  Layer layer = {x, y, {other, y.height, y.width, out, bf16}, filters, bias, padding, direct, &allowance};
  long tiles = count * ((y.height + 3) / 4) * ((y.width + 3) / 4), planes = 36 * (in * out + GAP);
#define FIRST(part) (tiles * (part) / threads)
#define BLOCK(part, n) FIRST(part) + n * block, least(block, FIRST(part + 1) - FIRST(part) - n * block)
#define BLOCKS(part) ((FIRST(part + 1) - FIRST(part) + block - 1) / block)
  Queue queues[threads];
  for (long part = 0; part < threads; part++) offer(queues + part, 0, output ? BLOCKS(part) : 0);
  PARALLEL for (long part = 0; part < threads; part++) {
    Share s = share_of(x, y, block, scratch + part * room);
    /* A helper only filters: the order of a thread's sums must be the same every time. */
    if (other && !BLOCKS(part)) memset(sums + part * planes, 0, planes * sizeof(float));
    for (long n = 0; other && n < BLOCKS(part); n++)
      convolve_block(&layer, s, BLOCK(part, n), take(queues + part, 1) >= 0, sums + part * planes, n > 0);
    EACH_LEFT(n, owner, 0) convolve_block(&layer, s, BLOCK(owner, n), 1, 0, 0);
  }
  return allowance >= 0;
}

/* The lanes in which a few pixels show that the gradient of tap `t`, between channel `o` of `grad`
 * and the channels of `x` from `c`, has a term that is not 0. */
static ints has_a_term(Images x, Images grad, long count, long padding, long o, long c, int t) {
  ints found = {0};
  for (long n = 0, pixels = count * grad.height * grad.width; n < PROBES; n++) {
    long pixel = n * 2654435761 % pixels, image = pixel / grad.width / grad.height;
    long row = pixel / grad.width % grad.height + t / 3 - padding, column = pixel % grad.width + t % 3 - padding;
    if (row < 0 || row >= x.height || column < 0 || column >= x.width) continue;
    if (load(grad.data, pixel * grad.channels + o - o % LANES, grad.bf16)[o % LANES] != 0)
      found |= load(x.data, ((image * x.height + row) * x.width + column) * x.channels + c, x.bf16) != 0;
  }
  return found;
}

/* From the threads' `sums` to the filters' gradient, which is [out][in][3][3]. Gives 0 if it has
 * given up. */
int finish(float *sums, float *taps, void *input, void *gradient, long count, long height, long width, long in,
           long out, long padding, long bf16, long threads) {
  Images x = {input, height, width, in, bf16};
  Images grad = {gradient, height + 2 * padding - 2, width + 2 * padding - 2, out, bf16};
  long plane = in * out + GAP;
  int is_finite = 1;
  PARALLEL for (long o = 0; o < out; o++) {
    float *own = sums + o * in;
    for (long part = 1; part < threads; part++)
      for (long p = 0; p < 36; p++)
        for (long c = 0; c < in; c += LANES)
          store(own, p * plane + c, load(own, p * plane + c, 0) + load(own, (part * 36 + p) * plane + c, 0), 0);
    for (long c = 0; c < in; c += LANES) {
      vec found[9], noise = collect_as(own + c, plane, 3, 1, 1, found);
      if (any((bits)is_not_finite(noise))) __atomic_store_n(&is_finite, 0, __ATOMIC_RELAXED);
      UNROLL for (int t = 0; t < 9; t++) {
        ints is_zero = found[t] * found[t] < noise;
        if (any((bits)is_zero)) is_zero &= ~has_a_term(x, grad, count, padding, o, c, 8 - t);
        vec tap = choose(is_zero, (vec){0}, found[t]);
        UNROLL for (int k = 0; k < LANES; k++) taps[(o * in + c + k) * 9 + 8 - t] = tap[k];
      }
    }
  }
  return is_finite;
}
