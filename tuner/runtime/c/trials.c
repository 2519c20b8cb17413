/* Running and timing one kernel in a tuner's worker, on the threads that will serve it. */
#include "internal.h"

static executor trial_executor;

void tuner_trials_start(int32_t threads, const int32_t *worker_cpus) {
    if (trial_executor.threads) executor_close(&trial_executor);
    executor_open(&trial_executor, threads, worker_cpus);
}

/* The seconds for each of the calls, or -1 if one failed. */
double tuner_trials_time(kernel_function *kernel, void *const *tensors, const int64_t *sizes,
                         int64_t calls) {
    executor *outer = executor_enter(&trial_executor);
    int status = 0;
    double started_s = now_s();
    for (int64_t call = 0; call < calls && !status; call++) status = kernel(tensors, sizes);
    double seconds = (now_s() - started_s) / calls;
    executor_leave(outer);
    return status ? -1 : seconds;
}

#ifdef __x86_64__
#include <cpuid.h>

static void evict_line(const char *line) {
    static int has_clflushopt = -1; /* Intel's plain clflush waits for each line in turn. */
    if (has_clflushopt < 0) {
        unsigned a, b = 0, c, d;
        __get_cpuid_count(7, 0, &a, &b, &c, &d);
        has_clflushopt = !!(b & bit_CLFLUSHOPT);
    }
    if (has_clflushopt) __asm__ volatile("clflushopt %0" ::"m"(*line));
    else __asm__ volatile("clflush %0" ::"m"(*line));
}
#else
static void evict_line(const char *line) { __asm__ volatile("dc civac, %0" ::"r"(line)); }
#endif

/* Takes the bytes out of every cache. */
void tuner_trials_evict(const char *data, size_t size_bytes) {
    for (size_t offset = 0; offset < size_bytes; offset += ALIGNMENT_BYTES)
        evict_line(data + offset);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
