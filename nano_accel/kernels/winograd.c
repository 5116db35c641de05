/* 3x3 convolutions of stride 1 by Winograd's F(4x4, 3x3): 36 products for 16 outputs, not 144.
 *
 * Images are NHWC, with channel counts that 16 divides. Each thread takes a block of 4x4 tiles
 * through all three stages while it is in cache: transform, 36 matrix products, transform back.
 * The interpolation points are 0, +-P, +-Q and infinity, which round less than 1 and 2 do.
 */
#include "products.h"

#define P 0.625f
#define Q 1.5f
#define GAP 16 /* between planes, or all 36 would compete for one cache set */

typedef struct { const void *data; long height, width, channels, bf16; } Images;
typedef struct { long image, top, left; } Tile;

INLINE Tile tile_at(long index, Images out) {
  long across = (out.width + 3) / 4, down = (out.height + 3) / 4;
  return (Tile){index / across / down, index / across % down * 4, index % across * 4};
}

INLINE long place(Images x, Tile t, long row, long column) {
  return ((t.image * x.height + t.top + row) * x.width + t.left + column) * x.channels;
}

INLINE int holds(Images x, Tile t, long row, long column) {
  return (unsigned long)(t.top + row) < (unsigned long)x.height &&
         (unsigned long)(t.left + column) < (unsigned long)x.width;
}

/* Each of the three transforms is one of these along the rows, and again along the columns. */
INLINE void of_input(const vec *d, long step, vec *r) {
  vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  vec even_p = d4 - Q * Q * d2, odd_p = d3 - Q * Q * d1;
  vec even_q = d4 - P * P * d2, odd_q = d3 - P * P * d1;
  r[0] = even_p - P * P * (d2 - Q * Q * d0);
  r[1] = even_p + P * odd_p, r[2] = even_p - P * odd_p;
  r[3] = even_q + Q * odd_q, r[4] = even_q - Q * odd_q;
  r[5] = d[5 * step] - Q * Q * d3 - P * P * odd_p;
}

INLINE void of_gradient(const vec *g, long step, vec *r) {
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

/* Spreads a tile of `side` pixels, 6 of an input or 4 of a gradient, over the 36 planes. */
INLINE void spread_as(Images x, Tile t, float *planes, long plane, int side, long bf16) {
  for (long c = 0; c < x.channels; c += LANES) {
    vec line[6], half[36];
    for (int i = 0; i < side; i++) {
      UNROLL for (int j = 0; j < side; j++)
        line[j] = holds(x, t, i, j) ? load(x.data, place(x, t, i, j) + c, bf16) : (vec){0};
      (side == 6 ? of_input : of_gradient)(line, 1, half + 6 * i);
    }
    for (int j = 0; j < 6; j++) {
      (side == 6 ? of_input : of_gradient)(half + j, 6, line);
      UNROLL for (int i = 0; i < 6; i++) *(vec *)(planes + (6 * i + j) * plane + c) = line[i];
    }
  }
}

static void spread_input(Images x, Tile t, long padding, float *planes, long plane) {
  t.top -= padding, t.left -= padding;
  x.bf16 ? spread_as(x, t, planes, plane, 6, 1) : spread_as(x, t, planes, plane, 6, 0);
}

static void spread_gradient(Images g, Tile t, float *planes, long plane) {
  g.bf16 ? spread_as(g, t, planes, plane, 4, 1) : spread_as(g, t, planes, plane, 4, 0);
}

static void collect(Images y, Tile t, const float *planes, long plane, const float *bias) {
  for (long c = 0; c < y.channels; c += LANES) {
    vec line[4], half[24], shift = bias ? load(bias, c, 0) : (vec){0};
    for (int j = 0; j < 6; j++)
      to_output((const vec *)(planes + j * plane + c), 6 * plane / LANES, half + 4 * j);
    for (int i = 0; i < 4; i++) {
      to_output(half + i, 4, line);
      UNROLL for (int j = 0; j < 4; j++) if (holds(y, t, i, j))
        store((void *)y.data, place(y, t, i, j) + c, line[j] + shift, y.bf16);
    }
  }
}

/* `scratch` has 36 * (block * (in + out) + 2 * GAP) floats for each thread; `block` is even. */
typedef struct { long first, last, x_plane, y_plane; float *xs, *ys; } Share;

INLINE Share share_of(long part, long parts, long count, Images x, Images y, long block, float *all) {
  long tiles = count * ((y.height + 3) / 4) * ((y.width + 3) / 4);
  long x_plane = block * x.channels + GAP, y_plane = block * y.channels + GAP;
  float *xs = all + part * 36 * (x_plane + y_plane);
  return (Share){tiles * part / parts, tiles * (part + 1) / parts, x_plane, y_plane, xs, xs + 36 * x_plane};
}

#define SIZES long count, long height, long width, long in, long out, long padding, long bf16
#define IMAGES(input, output)                  \
  Images x = {input, height, width, in, bf16}; \
  Images y = {output, height + 2 * padding - 2, width + 2 * padding - 2, out, bf16}

/* `filters` is [36][out / 16][in][16]. */
void convolve(const void *input, const float *filters, const float *bias, void *output, SIZES,
              long block, float *scratch, long threads) {
  IMAGES(input, output);
  PARALLEL for (long part = 0; part < threads; part++) {
    Share s = share_of(part, threads, count, x, y, block, scratch);
    for (long start = s.first; start < s.last; start += block) {
      long tiles = least(block, s.last - start), spare = tiles % 2;
      for (long t = 0; t < tiles; t++)
        spread_input(x, tile_at(start + t, y), padding, s.xs + t * in, s.x_plane);
      for (int p = 0; p < 36; p++) {
        memset(s.xs + p * s.x_plane + tiles * in, 0, spare * in * sizeof(float));
        Factors f = {s.xs + p * s.x_plane, {filters + p * in * out}, in, 1, 16, in};
        product(f, 16 * in, tiles + spare, s.ys + p * s.y_plane, out, 0);
      }
      for (long t = 0; t < tiles; t++)
        collect(y, tile_at(start + t, y), s.ys + t * out, s.y_plane, bias);
    }
  }
}

/* Fills `sums`, [threads][36][in][out], with each thread's part of the filters' gradient. */
void correlate(const void *input, const void *gradient, float *sums, SIZES, long block,
               float *scratch, long threads) {
  IMAGES(input, gradient);
  PARALLEL for (long part = 0; part < threads; part++) {
    Share s = share_of(part, threads, count, x, y, block, scratch);
    float *own = sums + part * 36 * in * out;
    if (s.first == s.last) memset(own, 0, 36 * in * out * sizeof(float));
    for (long start = s.first; start < s.last; start += block) {
      long tiles = least(block, s.last - start);
      for (long t = 0; t < tiles; t++) {
        spread_input(x, tile_at(start + t, y), padding, s.xs + t * in, s.x_plane);
        spread_gradient(y, tile_at(start + t, y), s.ys + t * out, s.y_plane);
      }
      for (int p = 0; p < 36; p++) {
        Factors f = {s.xs + p * s.x_plane, {s.ys + p * s.y_plane}, 1, in, out, tiles};
        product(f, 16, in, own + p * in * out, out, start > s.first);
      }
    }
  }
}
