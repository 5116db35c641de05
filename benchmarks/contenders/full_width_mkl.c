// MKL takes its widest kernels only on Intel's CPUs. Preloaded, these replace its checks.

int mkl_serv_intel_cpu_true(void) { return 1; }

int mkl_serv_intel_cpu(void) { return 1; }

int mkl_serv_cpuiszen(void) { return 0; }
