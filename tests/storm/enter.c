/* Runs a command in a cgroup, and asks no user directory: enter CGROUP_DIRECTORY UID COMMAND... */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	int members;

	if (argc < 4)
		return 2;
	members = openat(open(argv[1], O_PATH | O_CLOEXEC), "cgroup.procs", O_WRONLY | O_CLOEXEC);
	if (write(members, "0", 1) < 0 || setuid((uid_t)atoi(argv[2])) < 0)
		err(1, "%s", argv[1]);
	execv(argv[3], argv + 3);
	err(1, "%s", argv[3]);
}
