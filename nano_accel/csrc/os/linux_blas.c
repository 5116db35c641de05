// Takes the float32 products that PyTorch hands to its BLAS, in the threads that ask for that.
//
// It costs no Python, and so reaches what no graph does: autograd's own backward, checkpointed
// layers, a library's custom functions and scripted code.
#include <time.h>

#include "api/os.h"
#include "gemm/products.h"
#include "os/linux_imports.h"

typedef void Sgemm(const char *, const char *, const int *, const int *, const int *, const float *,
                   const float *, const int *, const float *, const int *, const float *, float *,
                   const int *);
typedef void SgemmBatch(int, const int *, const int *, const int *, const int *, const int *,
                        const float *, const float **, const int *, const float **, const int *,
                        const float *, float **, const int *, int, const int *);

enum {
  COLUMN_MAJOR = 102,  // these two are as CBLAS numbers them
  NOT_TRANSPOSED = 111,
  NARROWEST = 2,  // a product with a vector has better kernels in any BLAS
};

static Blas theirs;
static _Thread_local BlasUse own;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// BLAS is column-major, so its C = A B is C' = B' A' in rows. False if it is left to them.
static bool multiply(bool a_transposed, bool b_transposed, GemmShape shape, float alpha,
                     const float *a, int64_t a_stride, const float *b, int64_t b_stride, float beta,
                     float *c, int64_t c_stride, int64_t count, const int64_t steps[3]) {
  const BlasUse use = own;
  if (!use.kernel || *use.calls < 0 || alpha != 1 || (beta != 0 && beta != 1) || shape.depth < 1 ||
      min(shape.rows, shape.columns) < NARROWEST || ((int (*)(void))theirs.in_parallel)()) {
    return false;
  }
  int64_t threads = ((int (*)(void))theirs.get_max_threads)();
  if (threads > use.most_threads) {
    return false;
  }
  Matrix out = {c, c_stride, 1};
  Products products = {b_transposed ? (Matrix){b, 1, b_stride} : (Matrix){b, b_stride, 1},
                       a_transposed ? (Matrix){a, 1, a_stride} : (Matrix){a, a_stride, 1},
                       beta ? out : (Matrix){0},
                       out,
                       shape,
                       count,
                       {steps[1], steps[0], steps[2], steps[2]}};
  *use.seconds -= now();
  ((void (*)(const Products *, float *, int64_t))use.kernel)(&products, use.scratch, threads);
  *use.seconds += now();
  ++*use.calls;
  return true;
}

static void sgemm(const char *a_form, const char *b_form, const int *m, const int *n, const int *k,
                  const float *alpha, const float *a, const int *lda, const float *b,
                  const int *ldb, const float *beta, float *c, const int *ldc) {
  if (!multiply((*a_form | ' ') != 'n', (*b_form | ' ') != 'n', (GemmShape){*n, *k, *m}, *alpha, a,
                *lda, b, *ldb, *beta, c, *ldc, 1, (int64_t[3]){0})) {
    ((Sgemm *)theirs.sgemm)(a_form, b_form, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
  }
}

static void sgemm_batch(int layout, const int *a_form, const int *b_form, const int *m,
                        const int *n, const int *k, const float *alpha, const float **a,
                        const int *lda, const float **b, const int *ldb, const float *beta,
                        float **c, const int *ldc, int groups, const int *count) {
  const float *const *matrices[] = {a, b, (const float *const *)c};
  int64_t steps[3] = {0};
  bool is_even = layout == COLUMN_MAJOR && groups == 1 && *count > 0;
  for (int which = 0; is_even && which < 3; which++) {
    const float *const *starts = matrices[which];
    steps[which] = *count > 1 ? starts[1] - starts[0] : 0;
    for (int64_t index = 2; index < *count; index++) {
      is_even &= starts[index] - starts[index - 1] == steps[which];
    }
  }
  if (!is_even ||
      !multiply(*a_form != NOT_TRANSPOSED, *b_form != NOT_TRANSPOSED, (GemmShape){*n, *k, *m},
                *alpha, *a, *lda, *b, *ldb, *beta, *c, *ldc, *count, steps)) {
    ((SgemmBatch *)theirs.sgemm_batch)(layout, a_form, b_form, m, n, k, alpha, a, lda, b, ldb, beta,
                                       c, ldc, groups, count);
  }
}

static Import single = {"/libtorch_cpu.so", "sgemm_", sgemm};
static Import batched = {"/libtorch_cpu.so", "cblas_sgemm_batch", sgemm_batch};

bool nano_blas_install(Blas blas) {
  theirs = blas;
  if (blas.sgemm_batch) {
    redirect_import(&batched, blas.sgemm_batch);
  }
  return redirect_import(&single, blas.sgemm);
}

void nano_blas_uninstall(void) {
  restore_import(&single);
  restore_import(&batched);
}

void nano_blas_use(BlasUse use) {
  own = use;
}
