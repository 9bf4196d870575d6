/* Adds up the CPU time that extension modules spend with Python's lock released. Load it with LD_PRELOAD. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <time.h>

atomic_llong released_nanoseconds;
static __thread long long released_at, released_here;

long long thread_released_nanoseconds(void) { return released_here; }

static long long thread_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

void *PyEval_SaveThread(void) {
    static void *(*save)(void);
    if (!save) save = dlsym(RTLD_NEXT, "PyEval_SaveThread");
    released_at = thread_nanoseconds();
    return save();
}

void PyEval_RestoreThread(void *state) {
    static void (*restore)(void *);
    if (!restore) restore = dlsym(RTLD_NEXT, "PyEval_RestoreThread");
    restore(state);
    long long released = released_at ? thread_nanoseconds() - released_at : 0;
    released_nanoseconds += released;
    released_here += released;
    released_at = 0;
}
