// The means and variances of NHWC images. PyTorch's NHWC kernels add up all the pixels in float32,
// and round up to 40 times as much as its NCHW ones. These add up in float64.
#include "norm/sweep.h"

typedef struct {
  Sweep sweep;
  Pixels input;
  const float *origins;  // [images][row]
} Moments;

// Sums x - origin, and its square.
static void moments_task(const void *args, int64_t task, int64_t thread) {
  Moments m = *(const Moments *)args;
  Sweep s = m.sweep;
  double *sums = zeroed_sums(s, task);
  const float *origin = m.origins + task / s.parts * s.row;
  Range pixels = pixels_of(s, task);
  for (int64_t first = pixels.begin; first < pixels.end; first += BLOCK_PIXELS) {
    int64_t count = min(BLOCK_PIXELS, pixels.end - first);
    for (int64_t c = 0, left = s.shape.channels; left > 0; c += LANES, left -= LANES) {
      // Squares are taken around a nearby value, or a large mean would swallow the variance.
      vfloat centre = load_pixel(m.input, first, c, left);
      vfloat linear = {0};
      vfloat quadratic = {0};
      for (int64_t pixel = first; pixel < first + count; pixel++) {
        prefetch_next_block(m.input, pixel, c);
        vfloat centred = load_pixel(m.input, pixel, c, left) - centre;
        linear += centred;
        quadratic += centred * centred;
      }
      vdouble sum = CONVERT(linear, vdouble);
      vdouble shift = CONVERT(centre, vdouble) - CONVERT(load_f32(origin + c), vdouble);
      *(vdouble *)(sums + c) += sum + (double)count * shift;
      *(vdouble *)(sums + s.row + c) +=
          CONVERT(quadratic, vdouble) + shift * (2 * sum + (double)count * shift);
    }
  }
}

INLINE void record(double mean, double variance, double count, int64_t c, int64_t channels,
                   float *statistics, RunningStatistics running) {
  statistics[c] = mean;
  statistics[channels + c] = variance;
  if (!running.mean) {
    return;
  }
  double momentum = running.momentum;
  running.mean[c] = momentum * mean + (1 - momentum) * running.mean[c];
  running.variance[c] =
      momentum * variance * count / (count - 1) + (1 - momentum) * running.variance[c];
}

int64_t KERNEL(norm_statistics_workspace)(NormShape shape, int64_t threads) {
  int64_t origins = shape.images * round_up(shape.channels, LANES);
  return sums_bytes(shape, threads) + origins * sizeof(float);
}

void KERNEL(norm_statistics)(Pixels input, int64_t group_size, float *statistics,
                             RunningStatistics running, NormShape shape, void *workspace,
                             int64_t threads) {
  Sweep s = sweep_of(shape, workspace, threads);
  float *origins = (float *)((char *)workspace + sums_bytes(shape, threads));
  double count = (double)shape.pixels * group_size;
  // The sums are taken around a group's first value, so that equal values have no variance at all.
  for (int64_t image = 0; image < shape.images; image++) {
    float *origin = memset(origins + image * s.row, 0, s.row * sizeof(float));
    for (int64_t first = 0; first < shape.channels; first += group_size) {
      float value = load_pixel(input, image * shape.pixels, first, 1)[0];
      for (int64_t c = first; c < first + group_size; c++) {
        origin[c] = __builtin_isfinite(value) ? value : 0;
      }
    }
  }
  run_sweep(moments_task, &(Moments){s, input, origins}, s);
  for (int64_t image = 0; image < shape.images; image++) {
    const double *sums = total_of(s, image);
    float *own = statistics + image * 2 * shape.channels;
    for (int64_t first = 0; first < shape.channels; first += group_size) {
      double sum = 0;
      double sum_of_squares = 0;
      for (int64_t c = first; c < first + group_size; c++) {
        sum += sums[c];
        sum_of_squares += sums[s.row + c];
      }
      double offset = sum / count;
      double mean = origins[image * s.row + first] + offset;
      double variance = sum_of_squares / count - offset * offset;
      for (int64_t c = first; c < first + group_size; c++) {
        record(mean, variance < 0 ? 0 : variance, count, c, shape.channels, own, running);
      }
    }
  }
}

void KERNEL(norm_merge_statistics)(const float *shard_statistics, const int64_t *shard_pixels,
                                   int64_t shards, float *statistics, RunningStatistics running,
                                   int64_t channels) {
  int64_t count = 0;
  for (int64_t n = 0; n < shards; n++) {
    count += shard_pixels[n];
  }
  for (int64_t c = 0; c < channels; c++) {
    double mean = 0;
    double variance = 0;
    for (int64_t n = 0; n < shards; n++) {
      mean += (double)shard_statistics[2 * n * channels + c] * shard_pixels[n];
    }
    mean /= count;
    for (int64_t n = 0; n < shards; n++) {
      double offset = shard_statistics[2 * n * channels + c] - mean;
      variance +=
          (shard_statistics[(2 * n + 1) * channels + c] + offset * offset) * shard_pixels[n];
    }
    record(mean, variance / count, count, c, channels, statistics, running);
  }
}
