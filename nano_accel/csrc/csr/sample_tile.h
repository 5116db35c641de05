// A tile is some columns of TILE samples, transposed. One weight then meets whole vectors of
// samples, wherever it is in its row (SparseProp, Nikdan et al. 2023).
#pragma once

#include "arch/vector.h"

enum {
  TILE = 32,
  VECTORS = TILE / LANES,
  DEPTH = 1024,  // a tile's most columns, so that it stays in L2
  PANEL = 64,    // outputs that are computed together
};

// The rows of a batch, from some column on.
typedef struct {
  const float *data;
  int64_t stride;
  const int64_t *index;
  int64_t count;
} Samples;

INLINE float *sample_row(Samples s, int64_t sample) {
  return (float *)s.data + (s.index ? s.index[sample] : sample) * s.stride;
}

INLINE Samples from_column(Samples s, int64_t column) {
  s.data += column;
  return s;
}

INLINE void prefetch_panel_row(Samples s, int64_t sample) {
  if (sample < s.count) {
    UNROLL
    for (int i = 0; i < PANEL; i += LINE_FLOATS) {
      __builtin_prefetch(sample_row(s, sample) + i, 0, 2);
    }
  }
}

// Transposes LANES floats from `column` on, of each of LANES rows.
INLINE void load_transposed(const float *const *rows, int64_t column, vfloat *to) {
#if LANES == 8 && defined(__AVX2__)
  // The loads cross the vectors' halves, so that no shuffle has to.
  UNROLL
  for (int half = 0; half < 8; half += 4) {
    __m256 pairs[4];
    UNROLL
    for (int i = 0; i < 4; i++) {
      __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows[i] + column + half));
      pairs[i] = _mm256_insertf128_ps(low, _mm_loadu_ps(rows[i + 4] + column + half), 1);
    }
    UNROLL
    for (int i = 0; i < 2; i++) {
      __m256 upper =
          i ? _mm256_unpackhi_ps(pairs[0], pairs[1]) : _mm256_unpacklo_ps(pairs[0], pairs[1]);
      __m256 lower =
          i ? _mm256_unpackhi_ps(pairs[2], pairs[3]) : _mm256_unpacklo_ps(pairs[2], pairs[3]);
      to[half + 2 * i] = _mm256_shuffle_ps(upper, lower, 0x44);
      to[half + 2 * i + 1] = _mm256_shuffle_ps(upper, lower, 0xee);
    }
  }
#else
  vfloat square[LANES];
  UNROLL
  for (int i = 0; i < LANES; i++) {
    square[i] = load_f32(rows[i] + column);
  }
  transpose_square((float *)square, LANES, (float *)to, LANES);
#endif
}

// Samples past the last are zeros. False if a value is not finite.
INLINE bool load_tile(Samples s, int64_t first, int64_t width, float *tile) {
  static const float zeros[DEPTH];
  vuint flaws = {0};
  // A cache line of samples at a time, so that each line of the tile is written once.
  for (int64_t line = 0; line < TILE; line += LINE_FLOATS) {
    const float *rows[LINE_FLOATS];
    for (int64_t i = 0; i < LINE_FLOATS; i++) {
      rows[i] = first + line + i < s.count ? sample_row(s, first + line + i) : zeros;
    }
    int64_t column = 0;
    for (; column + LANES <= width; column += LANES) {
      UNROLL
      for (int part = 0; part < LINE_FLOATS; part += LANES) {
        vfloat square[LANES];
        load_transposed(rows + part, column, square);
        UNROLL
        for (int i = 0; i < LANES; i++) {
          flaws |= (vuint)(square[i] - square[i]);
          store_f32(tile + (column + i) * TILE + line + part, square[i]);
        }
      }
    }
    for (; column < width; column++) {
      for (int64_t i = 0; i < LINE_FLOATS; i++) {
        flaws |= (uint32_t)!__builtin_isfinite(rows[i][column]);
        tile[column * TILE + line + i] = rows[i][column];
      }
    }
  }
  return !any_bit(flaws);
}

// Stores a tile of PANEL columns, of which `width` count, or `adds` it to what is there.
INLINE void store_tile(const float *tile, Samples s, int64_t first, int64_t width, bool adds) {
  for (int64_t part = 0; part < TILE && first + part < s.count; part += LANES) {
    int64_t samples = min(LANES, s.count - first - part);
    float *rows[LANES];
    for (int64_t i = 0; i < LANES; i++) {
      rows[i] = sample_row(s, first + part + min(i, samples - 1));
    }
    int64_t column = 0;
    for (; samples == LANES && column + LANES <= width; column += LANES) {
      const float *columns[LANES];
      vfloat square[LANES];
      UNROLL
      for (int i = 0; i < LANES; i++) {
        columns[i] = tile + (column + i) * TILE;
      }
      load_transposed(columns, part, square);
      UNROLL
      for (int i = 0; i < LANES; i++) {
        if (adds) {
          square[i] += load_f32(rows[i] + column);
        }
        store_f32(rows[i] + column, square[i]);
      }
    }
    for (; column < width; column++) {
      for (int64_t i = 0; i < samples; i++) {
        rows[i][column] = tile[column * TILE + part + i] + (adds ? rows[i][column] : 0);
      }
    }
  }
}
