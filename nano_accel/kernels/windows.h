/* The windows that a convolution slides over NHWC images. */
typedef struct { long count, height, width, in, out, rows, columns, size, stride, padding, bf16; } Windows;

#define WINDOWS long count, long height, long width, long in, long out, long rows, long columns, \
                long size, long stride, long padding, long bf16
#define THE_WINDOWS {count, height, width, in, out, rows, columns, size, stride, padding, bf16}

/* Where one window lies: its corner's pixel, and which of its taps are inside the image. */
typedef struct { long corner, top, bottom, left, right; } Window;

INLINE Window window_at(Windows w, long image, long row, long column) {
  long y = row * w.stride - w.padding, x = column * w.stride - w.padding;
  return (Window){(image * w.height + y) * w.width + x, most(0, -y), least(w.size, w.height - y),
                  most(0, -x), least(w.size, w.width - x)};
}
