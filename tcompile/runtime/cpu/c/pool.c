/* Runs a range of a launch plan on a persistent pool of threads.
 *
 * A kernel does units [begin, end) of its work. Units are independent, so results do not depend
 * on which thread takes which. A launch's first three scalars are its number of units, how many a
 * thread takes at a time (0: an equal share), and the bytes of scratch memory for each thread.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, value) __atomic_fetch_add(&(x), value, __ATOMIC_SEQ_CST)
#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("isb" ::: "memory")
#else
#define RELAX() __asm__ volatile("" ::: "memory")
#endif

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

enum { PAUSE_MILLISECONDS = 100 };
enum { NO_SCRATCH = 8, SPINS = 1 << 14 }; /* spinning bridges the gap between two launches */

typedef int (*Kernel)(void *const *buffers, const int64_t *scalars, int64_t begin, int64_t end,
                      char *scratch);
typedef struct { int64_t size; char *memory; } Scratch;

static struct {
    Kernel kernel;
    void *const *buffers;
    const int64_t *scalars;
    int64_t grain;
    int threads, errors;
    _Alignas(64) int64_t next;
    _Alignas(64) int64_t open; /* the number of the job that workers may join, or 0 */
    int inside, asleep;
} job;

static int64_t jobs;
static int workers, taken;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static pthread_key_t scratch_key;

static char *scratch_memory(int64_t size) {
    Scratch *own = pthread_getspecific(scratch_key);
#ifdef __SANITIZE_ADDRESS__ /* room left by an earlier kernel would hide an overflow */
    if (own) own->size = -1;
#endif
    if (!own || own->size < size) {
        free(own);
        if ((own = malloc(size + 256)))
            *own = (Scratch){size, (char *)(((uintptr_t)own + 255) & -128)};
        pthread_setspecific(scratch_key, own);
    }
    return own ? own->memory : 0;
}

static int run_units(Kernel kernel, void *const *buffers, const int64_t *scalars, int64_t begin,
                     int64_t end) {
    char *scratch = scalars[2] ? scratch_memory(scalars[2]) : 0;
    return scalars[2] && !scratch ? NO_SCRATCH : kernel(buffers, scalars + 3, begin, end, scratch);
}

static void work(void) {
    int64_t units = job.scalars[0];
    for (int64_t begin; (begin = ADD(job.next, job.grain)) < units;) {
        int64_t end = begin + job.grain < units ? begin + job.grain : units;
        int errors = run_units(job.kernel, job.buffers, job.scalars, begin, end);
        if (errors) __atomic_fetch_or(&job.errors, errors, __ATOMIC_SEQ_CST);
    }
}

static void *worker(void *number) {
    for (int64_t done = 0, seen;; done = seen) {
        for (int spins = 0; !(seen = LOAD(job.open)) || seen == done; spins++) {
            RELAX();
            if (spins < SPINS) continue;
            pthread_mutex_lock(&sleep_lock);
            ADD(job.asleep, 1);
            if (!(seen = LOAD(job.open)) || seen == done) pthread_cond_wait(&wake, &sleep_lock);
            ADD(job.asleep, -1);
            pthread_mutex_unlock(&sleep_lock);
            spins = 0;
        }
        if ((intptr_t)number >= LOAD(job.threads)) continue; /* a small job need not wait for them all */
        ADD(job.inside, 1);
        if (LOAD(job.open) == seen && (intptr_t)number < job.threads) work();
        ADD(job.inside, -1);
    }
    return 0;
}

static void hire(int threads) {
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; workers < threads - 1; workers++) {
        if (pthread_create(&thread, 0, worker, (void *)(intptr_t)(workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, 0);
}

static int launch(Kernel kernel, void *const *buffers, const int64_t *scalars, int threads) {
    int64_t units = scalars[0], grain = scalars[1] ? scalars[1] : (units + threads - 1) / threads;
    if (units <= 0) return 0;
    /* While another caller has the pool, this one works alone. */
    if (threads == 1 || units <= grain || __atomic_exchange_n(&taken, 1, __ATOMIC_ACQUIRE))
        return run_units(kernel, buffers, scalars, 0, units);
    if (threads > (units + grain - 1) / grain) threads = (units + grain - 1) / grain;
    if (workers < threads - 1) hire(threads);
    job.kernel = kernel, job.buffers = buffers, job.scalars = scalars;
    job.grain = grain, job.errors = 0, job.next = 0;
    STORE(job.threads, threads);
    STORE(job.open, ++jobs);
    if (LOAD(job.asleep)) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work();
    STORE(job.open, 0);
    for (int spins = 0; LOAD(job.inside); spins += spins < SPINS) {
        if (spins < SPINS) RELAX();
        else sched_yield();
    }
    int errors = job.errors;
    __atomic_store_n(&taken, 0, __ATOMIC_RELEASE);
    return errors;
}

/* Threads do not survive a fork, so the child starts with an empty pool. */
static void forget_workers(void) {
    workers = taken = job.open = job.inside = job.asleep = 0;
    pthread_mutex_init(&sleep_lock, 0);
    pthread_cond_init(&wake, 0);
}

__attribute__((constructor)) static void set_up(void) {
    pthread_key_create(&scratch_key, free);
    pthread_atfork(0, 0, forget_workers);
}

static int64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* table[i] is where step i stands in the table. A step is its kernel, the place of its scalars,
 * its number of buffers, and a slot and a byte offset for each of those.
 * Returns the bits of any errors, or after a while, minus the step to go on from. */
int KERNEL(const int64_t *table, const int64_t *scalars, char *const *slots, int begin, int end,
           int threads) {
    int64_t pause = milliseconds() + PAUSE_MILLISECONDS;
    for (int i = begin; i < end; i++) {
        if (i > begin && milliseconds() > pause) return -i;
        const int64_t *step = table + table[i];
        void *buffers[step[2] + 1];
        for (int b = 0; b < step[2]; b++) buffers[b] = slots[step[3 + 2 * b]] + step[4 + 2 * b];
        int errors = launch((Kernel)step[0], buffers, scalars + step[1], threads);
        if (errors) return errors;
    }
    return 0;
}
