/* Starts a job as HTCondor's starter does: starter -a SLOT CGROUP_DIRECTORY UID COMMAND... */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int members, status;

	if (argc < 6)
		return 2;
	if (fork() != 0) {
		if (wait(&status) < 0 || WIFSIGNALED(status))
			puts("killed");
		return 0;
	}
	members = openat(open(argv[3], O_PATH | O_CLOEXEC), "cgroup.procs", O_WRONLY | O_CLOEXEC);
	if (write(members, "0", 1) < 0 || setuid((uid_t)atoi(argv[4])) < 0)
		err(1, "%s", argv[3]);
	execv(argv[5], argv + 5);
	err(1, "%s", argv[5]);
}
