// Allocates under a seccomp filter that kills it for any system call outside a short list.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "small_driver.h"

#define ALLOW(name) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

int main(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), // the call's number
        ALLOW(brk), ALLOW(exit_group), ALLOW(fcntl), ALLOW(getpid), ALLOW(mmap), ALLOW(munmap), ALLOW(write),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    setbuf(stdout, NULL);
    start_driver();
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return 1;
    if (allocate_and_free(TOO_MANY_BYTES)) puts("refused");
    if (!allocate_and_free(FITTING_BYTES)) puts("allocated");
}
