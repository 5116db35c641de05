// Runs a small program of vector operations over tiles that fit the first cache, as numexpr does.
// So a chain of pointwise operations and row reductions reads and writes memory once, and needs no
// compiler.
#include "pointwise/program.h"

#include "arch/threads.h"
#include "arch/vector_math.h"

enum {
  DIMENSIONS = 4,
  TILE = 1536,  // floats in a register, unless a whole row is longer
  TILE_WIDTH = 256,
  SUMMED_TILE_WIDTH = 96,  // a taller tile goes to float64 less often
  TASK_SIZE = 1 << 13,
};

// With the number of arguments, which are a, b, c and d. A bound that is NaN is no bound.
// `mul_add` rounds its product, as two operations would: its `low` is 0, which the compiler can't
// know, and so only that difference is contracted.
// clang-format off
#define POINTWISE(X)                                                                      \
  X(copy, 1, a)                                                                           \
  X(add, 2, a + b)                                                                        \
  X(sub, 2, a - b)                                                                        \
  X(mul, 2, a * b)                                                                        \
  X(div, 2, a / b)                                                                        \
  X(fma, 3, a * b + c)                                                                    \
  X(mul_add, 3, (a * b - low) + c)                                                        \
  X(sub_mul, 3, (a - b) * c)                                                              \
  X(normalise, 4, (a - b) * c + d)                                                        \
  X(divide, 1, a / low)                                                                   \
  X(scale, 1, a * low)                                                                    \
  X(shift, 1, a + low)                                                                    \
  X(round_to_bf16, 1, from_bf16(to_bf16(a)))                                              \
  X(abs, 1, vabs(a))                                                                      \
  X(sqrt, 1, vsqrt(a))                                                                    \
  X(exp, 1, vexp(a))                                                                      \
  X(tanh, 1, vtanh(a))                                                                    \
  X(sigmoid, 1, vsigmoid(a))                                                              \
  X(erf, 1, verf(a))                                                                      \
  X(gelu, 1, vgelu(a))                                                                    \
  X(gelu_backward, 2, vgelu_derivative(a) * b)                                            \
  X(silu, 1, a * vsigmoid(a))                                                             \
  X(silu_backward, 2, vsilu_derivative(a) * b)                                            \
  X(hardswish, 1, vhardswish(a))                                                          \
  X(hardswish_backward, 2, vhardswish_backward(a, b))                                     \
  X(clamp, 1, vclamp(a, low, high))                                                       \
  X(above, 2, vabove(a, low, b))                                                          \
  X(between, 2, vbetween(a, low, high, b))                                                \
  X(within, 2, (vfloat)((vint)b & ~(is_nan(a) | (a < low) | (a > high))))                 \
  X(log, 1, vlog(a))                                                                      \
  X(log1p, 1, vlog1p(a))                                                                  \
  X(expm1, 1, vexpm1(a))                                                                  \
  X(sin, 1, vsine(a, 0))                                                                  \
  X(cos, 1, vsine(a, 1))                                                                  \
  X(minimum, 2, select_float((a < b) | is_nan(a), a, b))                                  \
  X(maximum, 2, select_float((a > b) | is_nan(a), a, b))                                  \
  X(if_equal, 4, select_float(a == b, c, d))                                              \
  X(if_at_least, 4, select_float(a >= b, c, d))                                           \
  X(if_greater, 4, select_float(a > b, c, d))
// clang-format on

#define OTHERS(X) X(load) X(constant) X(row_sum) X(row_mean) X(row_max) X(rotate_half) X(accumulate)

#define AS_NUMBER(name, ...) OP_##name,
#define AS_TEXT(name, ...) #name,

enum {
  POINTWISE(AS_NUMBER) OTHERS(AS_NUMBER) OPERATIONS
};

int64_t KERNEL(program_operation)(const char *name) {
  static const char *const names[] = {POINTWISE(AS_TEXT) OTHERS(AS_TEXT)};
  for (int64_t operation = 0; operation < OPERATIONS; operation++) {
    if (strcmp(name, names[operation]) == 0) {
      return operation;
    }
  }
  return -1;
}

// A tile's values. It may point straight into an operand. A stride is 0 where they repeat, and a
// value that repeats along its row fills one vector.
typedef struct {
  float *data;
  int64_t row_stride;
  int64_t step;  // LANES or 0
} Register;

typedef struct {
  const Instruction *code;
  int64_t length;
  int64_t stores;
  Space space;
  const Operand *operands;
  void *const *addresses;
  int64_t rows;
  int64_t tasks;
  int64_t column_parts;
  const int64_t *cuts;  // of the rows, if some are skipped
  int64_t register_floats;
  float *registers;  // [threads][registers][register_floats]
  double *sums;      // [tasks][sums, padded], so that it doesn't matter who runs a task
} Program;

// Neighbours in the last dimension of rows, and some of their columns.
typedef struct {
  const Program *program;
  int64_t position[DIMENSIONS];
  int64_t rows;
  int64_t column;
  int64_t columns;
  int64_t width;  // the columns, padded to whole vectors
  Register *registers;
  float *storage;
  double *sums;
  int64_t prefetched;  // operands
} Tile;

INLINE int64_t offset_in(const Tile *t, const Operand *o) {
  int64_t offset = t->column * o->column_stride;
  UNROLL
  for (int d = 0; d < DIMENSIONS; d++) {
    offset += t->position[d] * o->strides[d];
  }
  return offset;
}

INLINE bool has_float_rows(const Operand *o) {
  return o->column_stride == 1 && o->item_bytes == sizeof(float);
}

INLINE bool is_direct(const Tile *t, const Operand *o) {
  return has_float_rows(o) && t->columns == t->width;
}

// Whether a row's last vector ends before the next row does. No result depends on its other lanes.
INLINE bool may_read_on(const Tile *t, const Operand *o) {
  int64_t rows_left =
      t->program->space.sizes[DIMENSIONS - 1] - t->position[DIMENSIONS - 1] - t->rows;
  return has_float_rows(o) && rows_left * o->strides[DIMENSIONS - 1] >= t->width - t->columns;
}

INLINE Register in_memory(const Tile *t, int64_t operand) {
  const Operand *o = t->program->operands + operand;
  float *data = (float *)t->program->addresses[operand] + offset_in(t, o);
  return (Register){data, o->strides[DIMENSIONS - 1], LANES};
}

INLINE Register in_storage(const Tile *t, int64_t index, bool varies_by_row,
                           bool varies_by_column) {
  int64_t width = varies_by_column ? t->width : LANES;
  return (Register){t->storage + index * t->program->register_floats, varies_by_row ? width : 0,
                    varies_by_column ? LANES : 0};
}

INLINE int64_t rows_of(const Tile *t, Register r) {
  return r.row_stride ? t->rows : 1;
}

INLINE vfloat vector_at(Register r, int64_t row, int64_t column) {
  return load_f32(r.data + row * r.row_stride + (r.step ? column : 0));
}

INLINE float value_at(Register r, int64_t row, int64_t column) {
  return r.data[row * r.row_stride + (r.step ? column : 0)];
}

INLINE vfloat load_items(const void *from, int64_t index, int64_t count, int64_t item_bytes) {
  if (item_bytes == 1) {
    return CONVERT(load_bytes((const uint8_t *)from + index, count), vfloat);
  }
  return load_partial(from, index, count, item_bytes == 2);
}

INLINE float load_item(const void *from, int64_t index, int64_t item_bytes) {
  if (item_bytes == 2) {
    return from_bf16((vushort){((const uint16_t *)from)[index]})[0];
  }
  return item_bytes == 1 ? ((const uint8_t *)from)[index] : ((const float *)from)[index];
}

// `item_bytes` is a constant.
INLINE void load_rows(const Tile *t, const char *from, const Operand *o, Register r,
                      int64_t item_bytes) {
  int64_t stride = o->column_stride;
  int64_t count = t->columns;
  int64_t row_bytes = o->strides[DIMENSIONS - 1] * item_bytes;
  int64_t ahead = row_bytes ? t->rows * row_bytes : count * item_bytes;
  for (int64_t i = rows_of(t, r); i; i--, from += row_bytes, r.data += r.row_stride) {
    if (stride == 0) {
      store_f32(r.data, splat(load_item(from, 0, item_bytes)));
    } else if (stride == 1) {
      for (int64_t j = 0; j < count; j += LANES) {
        __builtin_prefetch(from + ahead + j * item_bytes, 0, 2);
        store_f32(r.data + j, load_items(from, j, count - j, item_bytes));
      }
    } else {
      store_f32(r.data + (count - 1) / LANES * LANES, (vfloat){0});
      for (int64_t j = 0; j < count; j++) {
        r.data[j] = load_item(from, j * stride, item_bytes);
      }
    }
  }
}

// From an operand whose rows are neighbours in memory, as a mask's are beside NHWC images.
static void load_transposed(const Tile *t, const void *from, const Operand *o, Register to) {
  float columns[LANES * LANES];
  float rows[LANES * LANES];
  for (int64_t top = 0; top < t->rows; top += LANES) {
    int64_t height = min(LANES, t->rows - top);
    // A whole vector of bytes is read faster than a part of one.
    int64_t readable = t->program->space.sizes[DIMENSIONS - 1] - t->position[DIMENSIONS - 1] - top;
    for (int64_t left = 0; left < t->columns; left += LANES) {
      for (int64_t j = 0; j < LANES; j++) {
        int64_t index = top + (left + j) * o->column_stride;
        vfloat column = {0};
        if (left + j < t->columns) {
          column = load_items(from, index, o->item_bytes == 1 ? readable : height, o->item_bytes);
        }
        store_f32(columns + j * LANES, column);
      }
      transpose_square(columns, LANES, rows, LANES);
      for (int64_t i = 0; i < height; i++) {
        store_f32(to.data + (top + i) * to.row_stride + left, load_f32(rows + i * LANES));
      }
    }
  }
}

static Register load_operand(const Tile *t, Instruction in) {
  const Operand *o = t->program->operands + in.memory;
  if (is_direct(t, o) || may_read_on(t, o)) {
    return in_memory(t, in.memory);
  }
  int64_t row_stride = o->strides[DIMENSIONS - 1];
  const char *first = (char *)t->program->addresses[in.memory] + offset_in(t, o) * o->item_bytes;
  Register r = in_storage(t, in.result, row_stride, o->column_stride);
  if (row_stride == 1 && o->column_stride > 1 && min(t->rows, t->columns) >= LANES / 4) {
    load_transposed(t, first, o, r);
  } else if (o->item_bytes == 1) {
    load_rows(t, first, o, r, 1);
  } else if (o->item_bytes == 2) {
    load_rows(t, first, o, r, 2);
  } else {
    load_rows(t, first, o, r, 4);
  }
  return r;
}

// Each is 1 unless its value is 0.
static void store_bytes(const Tile *t, Register r, int64_t operand) {
  const Operand *o = t->program->operands + operand;
  uint8_t *to = (uint8_t *)t->program->addresses[operand] + offset_in(t, o);
  for (int64_t i = 0; i < t->rows; i++, to += o->strides[DIMENSIONS - 1]) {
    int64_t j = 0;
    for (; o->column_stride == 1 && j + LANES <= t->columns; j += LANES) {
      *(vbyte *)(to + j) = CONVERT((vector_at(r, i, j) != 0) & 1, vbyte);
    }
    for (; j < t->columns; j++) {
      to[j * o->column_stride] = value_at(r, i, j) != 0;
    }
  }
}

// `bf16` is a constant.
INLINE void store_rows(const Tile *t, Register r, int64_t operand, bool bf16) {
  const Operand *o = t->program->operands + operand;
  int64_t stride = o->column_stride;
  int64_t count = t->columns;
  int64_t row_stride = o->strides[DIMENSIONS - 1];
  int64_t ahead = row_stride ? t->rows * row_stride : count;
  void *to = element(t->program->addresses[operand], offset_in(t, o), bf16);
  for (int64_t i = 0, rows = t->rows; i < rows; i++, to = element(to, row_stride, bf16)) {
    for (int64_t j = 0; stride == 1 && j < count; j += LANES) {
      __builtin_prefetch(element(to, ahead + j, bf16), 1, 2);
      store_partial(to, j, vector_at(r, i, j), count - j, bf16);
    }
    for (int64_t j = 0; stride != 1 && j < (stride ? count : 1); j++) {
      store_partial(to, j * stride, splat(value_at(r, i, j)), 1, bf16);
    }
  }
}

static void store_operand(const Tile *t, Register r, int64_t operand) {
  int64_t item_bytes = t->program->operands[operand].item_bytes;
  if (item_bytes == 1) {
    store_bytes(t, r, operand);
  } else if (item_bytes == 2) {
    store_rows(t, r, operand, true);
  } else {
    store_rows(t, r, operand, false);
  }
}

#define AS_CASE(name, arguments, expression) \
  case OP_##name:                            \
    return expression;

INLINE vfloat evaluate(int operation, vfloat v[4], vfloat low, vfloat high) {
  vfloat a = v[0];
  vfloat b = v[1];
  vfloat c = v[2];
  vfloat d = v[3];
  switch (operation) { POINTWISE(AS_CASE) }
  return a;
}

// Each operation prefetches the next tile of one operand, so that waiting for memory and computing
// overlap. With none left, it names memory that is in the cache already.
INLINE Register next_to_prefetch(Tile *t, Register in_cache) {
  const Program *p = t->program;
  while (t->prefetched < p->space.operands) {
    const Operand *o = p->operands + t->prefetched++;
    if (has_float_rows(o) && !o->sums && (o->strides[DIMENSIONS - 1] || p->rows == 1)) {
      Register next = in_memory(t, t->prefetched - 1);
      next.data += p->rows == 1 ? t->columns : t->rows * next.row_stride;
      return next;
    }
  }
  return in_cache;
}

// `operation` and `count` are constants.
INLINE Register map(Tile *t, Instruction in, int operation, int count) {
  int32_t indices[] = {in.a, in.b, in.c, in.d};
  Register from[4];
  bool by_row = false;
  bool by_column = false;
  UNROLL
  for (int n = 0; n < count; n++) {
    from[n] = t->registers[indices[n]];
    by_row |= from[n].row_stride != 0;
    by_column |= from[n].step != 0;
  }
  bool is_stored = in.memory >= 0 && is_direct(t, t->program->operands + in.memory);
  Register out = is_stored ? in_memory(t, in.memory) : in_storage(t, in.result, by_row, by_column);
  int64_t rows = rows_of(t, out);
  int64_t width = out.step ? t->width : LANES;
  bool is_flat = out.row_stride == width;
  UNROLL
  for (int n = 0; n < count; n++) {
    is_flat &= from[n].row_stride == (from[n].step ? width : 0);
  }
  if (is_flat) {
    width *= rows;
    rows = 1;
  }
  Register ahead = out.step && (out.row_stride || t->rows == 1) ? next_to_prefetch(t, out) : out;
  vfloat low = splat(in.low);
  vfloat high = splat(in.high);
  for (int64_t i = 0; i < rows; i++) {
    const float *next[4];
    UNROLL
    for (int n = 0; n < count; n++) {
      next[n] = from[n].data + i * from[n].row_stride;
    }
    float *to = out.data + i * out.row_stride;
    UNROLL_TWICE
    for (int64_t j = 0; j < width; j += LANES) {
      vfloat values[4] = {0};
      UNROLL
      for (int n = 0; n < count; n++) {
        values[n] = load_f32(next[n]);
        next[n] += from[n].step;
      }
      __builtin_prefetch(ahead.data + i * ahead.row_stride + j, 0, 2);
      store_f32(to + j, evaluate(operation, values, low, high));
    }
  }
  if (in.memory >= 0 && !is_stored) {
    store_operand(t, out, in.memory);
  }
  return out;
}

// With four sums at a time, which hides their latency and rounds less.
INLINE vfloat sum_of_row(const Tile *t, Register r, int64_t row) {
  vfloat sums[4] = {0};
  int64_t j = 0;
  for (; j + 4 * LANES <= t->columns; j += 4 * LANES) {
    UNROLL
    for (int n = 0; n < 4; n++) {
      sums[n] += vector_at(r, row, j + n * LANES);
    }
  }
  for (; j < t->columns; j += LANES) {
    sums[0] += (vfloat)((vint)vector_at(r, row, j) & first_lanes(t->columns - j));
  }
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Most rows differ within their first vector, so this costs little.
INLINE bool is_constant_row(const Tile *t, Register r, int64_t row) {
  vfloat first = splat(value_at(r, row, 0));
  for (int64_t j = 0; j < t->columns; j += LANES) {
    if (any_bit((vuint)((vector_at(r, row, j) != first) & first_lanes(t->columns - j)))) {
      return false;
    }
  }
  return true;
}

// The sum over `count`. The mean of equal values must be that value, which a rounded sum would
// miss: their norm is then zero, however small its epsilon.
INLINE vfloat mean_of_row(const Tile *t, Register r, int64_t row, float count) {
  if (is_constant_row(t, r, row)) {
    return splat((double)value_at(r, row, 0) * t->columns / count);
  }
  return sum_of_row(t, r, row) / count;
}

// It passes over NaNs.
INLINE vfloat max_of_row(const Tile *t, Register r, int64_t row) {
  vfloat largest = splat(-__builtin_inff());
  for (int64_t j = 0; j < t->columns; j += LANES) {
    vfloat value = vector_at(r, row, j);
    largest = select_float((value > largest) & first_lanes(t->columns - j), value, largest);
  }
  return reduce_max(largest);
}

static Register reduce_rows(const Tile *t, Instruction in) {
  Register from = t->registers[in.a];
  Register out = in_storage(t, in.result, from.row_stride, false);
  for (int64_t i = 0; i < rows_of(t, out); i++) {
    store_f32(out.data + i * LANES, in.operation == OP_row_sum    ? sum_of_row(t, from, i)
                                    : in.operation == OP_row_mean ? mean_of_row(t, from, i, in.low)
                                                                  : max_of_row(t, from, i));
  }
  return out;
}

// The second half of each row, negated, and then the first, as rotary embeddings have it.
static Register rotate_half(const Tile *t, Instruction in) {
  Register from = t->registers[in.a];
  Register out = in_storage(t, in.result, from.row_stride, true);
  int64_t half = t->columns / 2;
  for (int64_t i = 0; i < rows_of(t, out); i++) {
    float *to = out.data + i * out.row_stride;
    store_f32(to + t->width - LANES, (vfloat){0});
    for (int64_t j = 0; j < half; j += LANES) {
      const float *row = from.data + i * from.row_stride;
      vfloat first = from.step ? load_partial(row, j, half - j, false) : load_f32(row);
      vfloat second = from.step ? load_partial(row, half + j, half - j, false) : first;
      store_partial(to, j, -second, half - j, false);
      store_partial(to, half + j, first, half - j, false);
    }
  }
  return out;
}

// Adds some rows' first `vectors` vectors to `sums`.
INLINE void add_columns(const float *from, Register r, int64_t rows, int vectors, double *sums) {
  vfloat own[4] = {0};
  for (int64_t i = 0; i < rows; i++, from += r.row_stride) {
    UNROLL
    for (int v = 0; v < vectors; v++) {
      own[v] += load_f32(from + v * r.step);
    }
  }
  UNROLL
  for (int v = 0; v < vectors; v++) {
    add_widened(sums + v * LANES, own[v]);
  }
}

// The gradient of an operand that was broadcast. A tile is summed in float32, and then in float64.
static void accumulate(const Tile *t, Instruction in) {
  const Operand *o = t->program->operands + in.memory;
  Register from = t->registers[in.a];
  int64_t row_stride = o->strides[DIMENSIONS - 1];
  int64_t together = row_stride ? 1 : t->rows;
  double *sums = t->sums + o->sums_start + offset_in(t, o);
  if (o->column_stride == 0) {
    for (int64_t i = 0; i < t->rows; i++) {
      sums[i * row_stride] += sum_of_row(t, from, i)[0];
    }
    return;
  }
  for (int64_t first = 0; first < t->rows; first += together, sums += row_stride) {
    const float *row = from.data + first * from.row_stride;
    int64_t j = 0;
    for (; o->column_stride == 1 && j + 4 * LANES <= t->columns; j += 4 * LANES) {
      add_columns(row + (from.step ? j : 0), from, together, 4, sums + j);
    }
    for (; o->column_stride == 1 && j + LANES <= t->columns; j += LANES) {
      add_columns(row + (from.step ? j : 0), from, together, 1, sums + j);
    }
    if (o->column_stride == 1 && j < t->columns) {
      double last[LANES] = {0};
      add_columns(row + (from.step ? j : 0), from, together, 1, last);
      for (int64_t lane = 0; j < t->columns; j++) {
        sums[j] += last[lane++];
      }
    }
    for (; j < t->columns; j++) {
      for (int64_t i = 0; i < together; i++) {
        sums[j * o->column_stride] += value_at(from, first + i, j);
      }
    }
  }
}

#define AS_MAP(name, arguments, expression)     \
  case OP_##name:                               \
    *result = map(t, in, OP_##name, arguments); \
    break;

static void run_tile(Tile *t) {
  t->prefetched = 0;
  for (int64_t n = 0; n < t->program->length; n++) {
    Instruction in = t->program->code[n];
    Register *result = t->registers + in.result;
    switch (in.operation) {
      POINTWISE(AS_MAP)
      case OP_load:
        *result = load_operand(t, in);
        break;
      case OP_constant:
        *result = in_storage(t, in.result, false, false);
        store_f32(result->data, splat(in.low));
        break;
      case OP_row_sum:
      case OP_row_mean:
      case OP_row_max:
        *result = reduce_rows(t, in);
        break;
      case OP_rotate_half:
        *result = rotate_half(t, in);
        break;
      case OP_accumulate:
        accumulate(t, in);
        break;
    }
  }
}

INLINE bool is_stored(Instruction in) {
  return in.memory >= 0 && in.operation < OP_load;
}

static void zero_tile(const Tile *t) {
  float zeros[LANES] = {0};
  for (int64_t n = 0; n < t->program->length; n++) {
    Instruction in = t->program->code[n];
    if (is_stored(in) && has_float_rows(t->program->operands + in.memory)) {
      Register to = in_memory(t, in.memory);
      for (int64_t i = 0; i < t->rows; i++) {
        memset(to.data + i * to.row_stride, 0, t->columns * sizeof(float));
      }
    } else if (is_stored(in)) {
      store_operand(t, (Register){zeros, 0, 0}, in.memory);
    }
  }
}

// Shortens the tile to the rows that are like its first, and gives whether they are live.
static bool keep_like_rows(Tile *t) {
  const Program *p = t->program;
  if (p->space.live < 0) {
    return true;
  }
  const Operand *o = p->operands + p->space.live;
  const uint8_t *live = (const uint8_t *)p->addresses[p->space.live] + offset_in(t, o);
  int64_t rows = 1;
  while (rows < t->rows && live[rows * o->strides[DIMENSIONS - 1]] == live[0]) {
    rows++;
  }
  t->rows = rows;
  return live[0];
}

INLINE int64_t tile_width(const Program *p) {
  if (p->rows == 1) {
    return TILE;
  }
  int64_t widest = p->space.sums ? SUMMED_TILE_WIDTH : TILE_WIDTH;
  if (p->space.columns <= widest) {
    return widest;
  }
  return round_up(ceil_div(p->space.columns, ceil_div(p->space.columns, widest)), LINE_FLOATS);
}

INLINE int64_t sums_stride(Space s) {
  return round_up(s.sums, LINE_FLOATS);
}

static int64_t row_cost(const void *args, int64_t row) {
  const Program *p = args;
  const uint8_t *live = p->addresses[p->space.live];
  for (int64_t d = DIMENSIONS - 1; row; row /= p->space.sizes[d--]) {
    live += row % p->space.sizes[d] * p->operands[p->space.live].strides[d];
  }
  return p->stores + (*live ? p->length : 0);
}

static void run_block(const Program *p, Range rows, Range columns, float *storage, double *sums) {
  Space s = p->space;
  int64_t widest = s.whole_rows ? s.columns : min(length(columns), tile_width(p));
  Register registers[s.registers];
  Tile t = {.program = p, .registers = registers, .storage = storage, .sums = sums};
  if (widest == 0) {
    return;
  }
  int64_t tallest = max(1, TILE / round_up(widest, LANES));
  for (int64_t d = DIMENSIONS - 1, rest = rows.begin; rest; rest /= s.sizes[d--]) {
    t.position[d] = rest % s.sizes[d];
  }
  for (int64_t row = rows.begin; row < rows.end; row += t.rows) {
    int64_t *last = t.position + DIMENSIONS - 1;
    t.rows = min(min(tallest, rows.end - row), s.sizes[DIMENSIONS - 1] - *last);
    bool is_live = keep_like_rows(&t);
    for (t.column = columns.begin; t.column < columns.end; t.column += widest) {
      t.columns = min(widest, columns.end - t.column);
      t.width = round_up(t.columns, LANES);
      is_live ? run_tile(&t) : zero_tile(&t);
    }
    *last += t.rows;
    for (int64_t d = DIMENSIONS - 1; d > 0 && t.position[d] == s.sizes[d]; d--) {
      t.position[d] = 0;
      t.position[d - 1]++;
    }
  }
}

static void run_task(const void *args, int64_t task, int64_t thread) {
  const Program *p = args;
  Space s = p->space;
  int64_t part = task / p->column_parts;
  Range rows = p->cuts ? (Range){p->cuts[part], p->cuts[part + 1]}
                       : split(p->rows, part, p->tasks / p->column_parts);
  Range columns = split_aligned(s.columns, LINE_FLOATS, task % p->column_parts, p->column_parts);
  double *sums = memset(p->sums + task * sums_stride(s), 0, s.sums * sizeof(double));
  run_block(p, rows, columns, p->registers + thread * s.registers * p->register_floats, sums);
}

INLINE void store_sums(const Program *p, int64_t operand, Range own) {
  const double *sums = p->sums + p->operands[operand].sums_start;
  float *to = p->addresses[operand];
#pragma omp simd
  for (int64_t j = own.begin; j < own.end; j++) {
    to[j] = sums[j];
  }
}

typedef struct {
  const Program *program;
  int64_t parts;
} Totals;

static void total_task(const void *args, int64_t part, int64_t thread) {
  const Program *p = ((const Totals *)args)->program;
  for (int64_t n = 0; n < p->space.operands; n++) {
    Range own = split(p->operands[n].sums, part, ((const Totals *)args)->parts);
    double *sums = p->sums + p->operands[n].sums_start;
    for (int64_t task = 1; task < p->tasks; task++) {
#pragma omp simd
      for (int64_t j = own.begin; j < own.end; j++) {
        sums[j] += sums[task * sums_stride(p->space) + j];
      }
    }
    store_sums(p, n, own);
  }
}

// Padded, or all the registers would compete for the same cache sets.
INLINE int64_t register_floats(Space s) {
  return round_up(max(TILE, s.whole_rows ? s.columns : 0), LINE_FLOATS) + 5 * LINE_FLOATS;
}

static Program plan(ProgramCall call, int64_t threads) {
  Space s = *call.space;
  int64_t rows = s.sizes[0] * s.sizes[1] * s.sizes[2] * s.sizes[3];
  int64_t tasks = tasks_for(rows * s.columns, max(TASK_SIZE, 2 * s.sums), threads);
  int64_t row_parts = 1;
  int64_t column_parts = 1;
  if (tasks > 1) {
    // The sums take no more memory than an operand.
    tasks = max(1, min(tasks, rows * s.columns / max(1, 2 * s.sums)));
    row_parts = min(rows, tasks);
    column_parts = s.whole_rows ? 1 : tasks / row_parts;
  }
  return (Program){.code = call.code,
                   .length = call.length,
                   .space = s,
                   .operands = call.operands,
                   .addresses = call.addresses,
                   .rows = rows,
                   .tasks = row_parts * column_parts,
                   .column_parts = column_parts,
                   .register_floats = register_floats(s)};
}

int64_t KERNEL(program_block_floats)(const Space *space) {
  return space->registers * register_floats(*space);
}

void KERNEL(program_block)(const ProgramCall *call, Range rows, Range columns, float *scratch) {
  Program p = plan(*call, 1);
  run_block(&p, rows, columns, scratch, NULL);
}

int64_t KERNEL(run_program_workspace)(ProgramCall call, int64_t threads) {
  return threads * KERNEL(program_block_floats)(call.space) * sizeof(float) +
         plan(call, threads).tasks * sums_stride(*call.space) * sizeof(double);
}

void KERNEL(run_program)(ProgramCall call, void *workspace, int64_t threads) {
  const Space *space = call.space;
  Program p = plan(call, threads);
  p.registers = workspace;
  p.sums = (double *)(p.registers + threads * KERNEL(program_block_floats)(space));
  if (p.tasks == 1) {  // a tiny program would notice the queues and the divisions
    memset(p.sums, 0, space->sums * sizeof(double));
    run_block(&p, (Range){0, p.rows}, (Range){0, space->columns}, p.registers, p.sums);
    for (int64_t n = 0; space->sums && n < space->operands; n++) {
      store_sums(&p, n, (Range){0, p.operands[n].sums});
    }
    return;
  }
  int64_t cuts[p.tasks + 1];
  if (space->live >= 0 && threads > NEIGHBOURS + 1) {  // among fewer, stealing evens it out
    for (int64_t n = 0; n < p.length; n++) {
      p.stores += is_stored(p.code[n]);
    }
    split_by_cost(row_cost, &p, p.rows, p.tasks / p.column_parts, cuts);
    p.cuts = cuts;
  }
  parallel_tasks(run_task, &p, p.tasks, threads);
  if (space->sums) {
    int64_t parts = min(threads, tasks_for(space->sums * p.tasks, TASK_SIZE, threads));
    parallel_tasks(total_task, &(Totals){&p, parts}, parts, parts > 1 ? threads : 1);
  }
}
