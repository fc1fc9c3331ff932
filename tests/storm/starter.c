/*
 * Starts a job as HTCondor's starter does: starter -a SLOT CGROUP_DIRECTORY UID COMMAND...
 *
 * With "-" for the directory, the command is a Docker client. The starter then outlives it.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SETUP_MICROSECONDS = 2000 }; /* a real one sets the cgroup's limits first */

static pid_t child;

static void send_back(int number)
{
	static const char report[] = "sent back\n";

	(void)number;
	if (write(STDOUT_FILENO, report, sizeof(report) - 1) < 0 || child <= 0)
		_exit(1);
	kill(child, SIGKILL);
}

static void vacate(int number)
{
	if (child <= 0)
		_exit(1);
	kill(child, number);
}

static void enter(const char *directory)
{
	int members;

	mkdir(directory, 0755);
	usleep(SETUP_MICROSECONDS);
	members = openat(open(directory, O_PATH | O_CLOEXEC), "cgroup.procs", O_WRONLY | O_CLOEXEC);
	if (write(members, "0", 1) < 0)
		err(1, "%s", directory);
}

int main(int argc, char **argv)
{
	bool is_docker;
	int status;

	if (argc < 6)
		return 2;
	is_docker = strcmp(argv[3], "-") == 0;
	signal(SIGQUIT, send_back);
	signal(SIGTERM, is_docker ? SIG_DFL : vacate);
	if ((child = fork()) != 0) {
		if (wait(&status) < 0 || WIFSIGNALED(status))
			puts("killed");
		fclose(stdout);
		fclose(stderr);
		while (is_docker)
			pause();
		return 0;
	}
	if (!is_docker)
		enter(argv[3]);
	if (setuid((uid_t)atoi(argv[4])) < 0)
		err(1, "setuid");
	execv(argv[5], argv + 5);
	err(1, "%s", argv[5]);
}
