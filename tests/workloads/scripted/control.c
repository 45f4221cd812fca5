// Operations that start, synchronise and end processes and threads.
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "script.h"

enum { MAX_THREADS = 64 };

static __thread pthread_t threads[MAX_THREADS];
static __thread int thread_count;
static pthread_barrier_t *meeting;

// Made before any fork, so that the whole family shares it.
__attribute__((constructor)) static void prepare_meeting(void) {
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(meeting, &attributes, 2);
}

static void meet(struct script *script) { pthread_barrier_wait(meeting); }

static void say_word(struct script *script) { say("%s %d", take_word(script), getpid()); }

static void wait_for_line(struct script *script) {
    char line[256];
    say_word(script);
    if (!read_line(line, sizeof line)) _exit(0);
}

static void sleep_ms(struct script *script) { usleep(take_number(script) * 1000); }

static void repeat(struct script *script) {
    uint64_t count = take_number(script);
    struct script block = take_block(script);
    while (count-- > 0) run_all(block);
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void repeat_for(struct script *script) {
    uint64_t end_ns = now_ns() + take_number(script) * 1000000;
    struct script block = take_block(script);
    while (now_ns() < end_ns) run_all(block);
}

static void set_variable(struct script *script) {
    const char *name = take_word(script);
    setenv(name, take_word(script), 1);
}

static void fork_block(struct script *script) {
    struct script block = take_block(script);
    pid_t child = fork();
    if (child < 0) die("cannot fork: %m");
    if (child > 0) return;
    thread_count = 0;
    run_all(block);
    _exit(0);
}

// The child borrows the parent's memory until the block ends or execs.
static void vfork_block(struct script *script) {
    struct script block = take_block(script);
    pid_t child = vfork();
    if (child < 0) die("cannot vfork: %m");
    if (child > 0) return;
    run_all(block);
    _exit(0);
}

static void exec_block(struct script *script) {
    struct script block = take_block(script);
    size_t count = block.end - block.next;
    char program[4096] = "", *arguments[count + 3];
    // By its real path, since /proc/self/exe would name the process "exe".
    if (readlink("/proc/thread-self/exe", program, sizeof program - 1) < 0) die("no path: %m");
    arguments[0] = program;
    arguments[1] = ""; // with no argument at all, an empty block would read standard input
    memcpy(arguments + 2, block.next, count * sizeof *arguments);
    arguments[count + 2] = NULL;
    execv(program, arguments);
    die("cannot exec %s: %m", program);
}

static void restart(struct script *script) {
    execl("/proc/thread-self/exe", "workload", NULL);
    die("cannot exec: %m");
}

static void *thread_main(void *block) {
    run_all(*(struct script *)block);
    free(block);
    return NULL;
}

static void thread_block(struct script *script) {
    struct script *block = malloc(sizeof *block);
    *block = take_block(script);
    if (thread_count == MAX_THREADS ||
        pthread_create(&threads[thread_count++], NULL, thread_main, block) != 0)
        die("cannot start a thread");
}

// A child that a signal ended is no failure: scripts kill themselves on purpose.
static void join(struct script *script) {
    while (thread_count > 0) pthread_join(threads[--thread_count], NULL);
    for (int status; wait(&status) > 0;)
        if (WIFEXITED(status) && WEXITSTATUS(status) != 0) die("a child failed");
}

static void exit_process(struct script *script) { _exit(take_number(script)); }
static void exit_thread(struct script *script) { pthread_exit(NULL); }
static void kill_self(struct script *script) { raise(SIGKILL); }

const struct operation control_operations[] = {
    {"say", "WORD: print the word and the pid", say_word},
    {"wait", "WORD: say it, then read a line; exit at the end of input", wait_for_line},
    {"meet", "- block until another thread or forked relative also meets", meet},
    {"sleep", "MILLISECONDS", sleep_ms},
    {"repeat", "COUNT { ... }", repeat},
    {"repeat-for", "MILLISECONDS { ... }", repeat_for},
    {"setenv", "NAME VALUE", set_variable},
    {"thread", "{ ... }", thread_block},
    {"fork", "{ ... }: a child forked after CUDA started cannot use it", fork_block},
    {"vfork", "{ ... }", vfork_block},
    {"exec", "{ ... }: become a new image of this program, running the block", exec_block},
    {"restart", "- become a new image, which reads the rest of standard input", restart},
    {"join", "- wait for the threads and children started here", join},
    {"exit", "STATUS", exit_process},
    {"exit-thread", "- end this thread alone, even if it is the leader", exit_thread},
    {"kill", "- die by SIGKILL", kill_self},
    {0},
};
