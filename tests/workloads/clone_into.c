// Usage: clone_into CGROUP COMMAND... Runs the command in a child that is born in that cgroup.
#include <fcntl.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **arguments) {
    struct clone_args request = {
        .flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = open(arguments[1], O_RDONLY)};
    if (syscall(SYS_clone3, &request, sizeof request) == 0) return execv(arguments[2], arguments + 2);
    int status;
    return wait(&status) < 0 || status != 0;
}
