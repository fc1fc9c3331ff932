/*
 * A job that checks its own isolation: job MANNER own|share MINORS
 *
 * It must open the GPUs whose minors are the digits of MINORS, and no other. It takes flock(2) on
 * each, which the kernel gives only if no descriptor of another job's is left. It says what it
 * finds on standard output, and ends when standard input does. Its children never end. A monitor
 * is no job: it holds its GPUs, and takes no lock.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define SLOW_FILE "/dev/shm/slow/file" /* closing it takes seconds, even after SIGKILL */

enum { GPUS = 8, CHECK_MILLISECONDS = 20, CHAINS = 3, BROOD = 30 };

static const char *manner, *minors;
static int lock;
static bool is_deaf, has_started, has_lost_a_gpu;

static void on_signal(int number)
{
	static const char report[] = "signalled\n";

	if (write(STDOUT_FILENO, report, sizeof(report) - 1) < 0 || (number == SIGTERM && !is_deaf))
		_exit(1);
}

static void check(bool keep_open)
{
	for (char minor = '0'; minor < '0' + GPUS; minor++) {
		char path[] = "/dev/nvidiaN";
		bool is_own = strchr(minors, minor) != NULL;
		int fd;

		path[sizeof(path) - 2] = minor;
		fd = open(path, O_RDWR | O_NOCTTY);
		if (fd < 0 && errno != EPERM && errno != EINTR)
			dprintf(STDOUT_FILENO, "wrong error: %s: %m\n", path);
		else if (fd >= 0 && !is_own)
			dprintf(STDOUT_FILENO, "wrong open: %s\n", path);
		else if (fd < 0 && errno == EPERM && is_own && !has_lost_a_gpu)
			has_lost_a_gpu = dprintf(STDOUT_FILENO, "%s %s\n",
						 has_started ? "lost" : "short", path);
		else if (fd >= 0 && lock != 0 && flock(fd, lock | LOCK_NB) < 0)
			dprintf(STDOUT_FILENO, "overlap: %s\n", path);
		if (fd >= 0 && !(keep_open && is_own))
			close(fd);
	}
}

static _Noreturn void stay(void)
{
	for (;; usleep(CHECK_MILLISECONDS * 1000))
		check(false);
}

/* Each process lives for less time than it takes to list it and look at it. */
static _Noreturn void run_away(void)
{
	for (;; usleep(200))
		if (fork() > 0)
			_exit(0);
}

static void start_children(int count, void (*life)(void))
{
	is_deaf = true;
	while (count-- > 0)
		if (fork() == 0)
			life();
}

int main(int argc, char **argv)
{
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");
	bool is_lazy;

	if (argc != 4)
		return 2;
	manner = argv[1];
	lock = strcmp(argv[2], "share") == 0 ? LOCK_SH : LOCK_EX;
	lock = strcmp(manner, "monitor") == 0 ? 0 : lock;
	minors = argv[3];
	is_deaf = strcmp(manner, "deaf") == 0;
	signal(SIGTERM, on_signal);
	signal(SIGCONT, on_signal);

	/* A lazy job holds its GPUs only now and then, so no scan can count on finding it. */
	is_lazy = strcmp(manner, "lazy") == 0;
	check(!is_lazy);
	has_started = true;
	if (!is_lazy)
		lock = 0;
	if (is_lazy || strcmp(manner, "orphan") == 0) {
		is_deaf = true;
		if (fork() == 0)
			stay();
		lock = 0;
	} else if (strcmp(manner, "brood") == 0) {
		start_children(BROOD, stay);
	} else if (strcmp(manner, "forks") == 0) {
		start_children(CHAINS, run_away);
	} else if (strcmp(manner, "slow") == 0 && open(SLOW_FILE, O_RDONLY) < 0) {
		dprintf(STDOUT_FILENO, "wrong error: %s: %m\n", SLOW_FILE);
	}
	dprintf(STDOUT_FILENO, "started %d %s\n", getpid(), visible != NULL ? visible : "");
	while (poll(&input, 1, CHECK_MILLISECONDS) <= 0)
		check(false);
	return 0;
}
