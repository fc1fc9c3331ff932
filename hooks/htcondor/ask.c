#define _GNU_SOURCE
#include "ask.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>

#include "../common/link.h"
#include "../common/mode.h"

enum {
	SILENCE_SECONDS = 60, /* of a daemon that hangs */
	RETRY_MILLISECONDS = 50,
};

static struct link to_daemon;
static volatile sig_atomic_t is_asking, is_stopped;

bool is_set(const char *value)
{
	return value != NULL && *value != '\0';
}

/* It would lose its place after a checkpoint, or would have to fetch its files again. */
bool has_work_to_lose(char *(*variable)(const char *name))
{
	const char *scratch = variable("_CONDOR_SCRATCH_DIR"), *iwd = variable("_CONDOR_JOB_IWD");
	bool has_transferred = is_set(scratch) && is_set(iwd) && strcmp(scratch, iwd) == 0;
	const char *earlier = variable("_CONDOR_JOB_PIDS"); /* -1 stands for an image's pull */

	return has_transferred || (is_set(earlier) && strcmp(earlier, "-1") != 0);
}

/* One request and its reply. Returns 0, or why there was no reply. */
static int exchange(const char *operation, const char *fields, char *reply, size_t size)
{
	int error = link_request(&to_daemon, operation, fields);

	is_asking = true;
	if (error == 0)
		error = is_stopped ? ECANCELED :
				     link_read_line(&to_daemon, SILENCE_SECONDS, reply, size);
	is_asking = false;
	link_close(&to_daemon);
	return error;
}

bool ask_daemon(const char *operation, const char *fields, int patience_seconds, char *reply,
		size_t size)
{
	const struct timespec pause = { .tv_nsec = RETRY_MILLISECONDS * 1000000L };
	int error, retries = patience_seconds * 1000 / RETRY_MILLISECONDS;

	for (;;) {
		/* Or else it is still worth one try, for a lease when enforcement resumes. */
		bool is_needed = is_enforcing();

		error = exchange(operation, fields, reply, size);
		if (error == 0 || error == ETIMEDOUT || is_stopped || !is_needed || retries-- == 0)
			break;
		nanosleep(&pause, NULL);
	}
	if (error != 0)
		link_describe_failure(error, reply, size);
	return error == 0;
}

void stop_asking(void)
{
	is_stopped = true;
	if (is_asking)
		shutdown(to_daemon.fd, SHUT_RDWR);
}

bool has_stopped_asking(void)
{
	return is_stopped;
}

/* A daemon that has not read the request, as when it is busy, refuses in JSON. */
const char *reason_in(char *reply)
{
	const char *reason = after_prefix(reply, "{\"version\": 1, \"ok\": false, \"error\": \"");

	if (reason != NULL)
		reply[reason - reply + (long)strcspn(reason, "\"")] = '\0';
	else
		reason = after_prefix(reply, "refused ");
	return reason != NULL ? reason : reply;
}

_Noreturn void refuse(const char *what, const char *reason)
{
	char *path = getenv("_CONDOR_WRAPPER_ERROR_FILE");
	int fd = path != NULL ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0644) : -1;

	if (fd >= 0) {
		const char *scratch = dirname(path);
		struct stat status;

		dprintf(fd, "gpufence: %s: %s\n", what, reason);
		/* The starter looks as the condor user, and ignores a file that it cannot reach. */
		fchmod(fd, 0644);
		if (stat(scratch, &status) == 0)
			chmod(scratch, (status.st_mode & 07777) | S_IXGRP | S_IXOTH);
	}
	fprintf(stderr, "gpufence: %s: %s\n", what, reason);
	exit(EXIT_REFUSED);
}
