/*
 * HTCondor's USER_JOB_WRAPPER: asks the daemon to fence this job, then becomes the job.
 *
 * It runs as the job's user in the job's environment, so it is static (LD_PRELOAD would run
 * before main) and it has no say: a job that fools it or skips it just gets no GPU.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define SOCKET_PATH "/run/gpufence/socket"
#define MODE_PATH "/run/gpufence/mode"
#define FAILURE_PATH "/run/gpufence/failure"
#define LEASED_CGROUPS_PATH "/run/gpufence/leased-cgroups"
#define CGROUP_MOUNT "/sys/fs/cgroup" /* HTCondor knows no other */
#define SITE_WRAPPER "GPUFENCE_SITE_WRAPPER"
#define REQUEST "{\"version\": 1, \"op\": \"fence-htcondor-job\"}\n"

enum {
	RESTART_SECONDS = 5,  /* rides out a restart of the daemon, and slows a refusal loop */
	RETRY_MILLISECONDS = 50,
	ANSWER_SECONDS = 600, /* the daemon bounds its own waits; this is for one that hangs */
	OPTIONAL_ANSWER_SECONDS = 5,
	LINE_SIZE = 16384,
	EXIT_REFUSED = 125,
	EXIT_CANNOT_RUN = 126,
	EXIT_NOT_FOUND = 127,
};

static const char *after_prefix(const char *text, const char *prefix)
{
	size_t length = strlen(prefix);

	return strncasecmp(text, prefix, length) == 0 ? text + length : NULL;
}

static bool is_set(const char *value)
{
	return value != NULL && *value != '\0';
}

/* Copies the rest of a file's first line that starts with the prefix; nothing if there is none. */
static bool find_line(const char *path, const char *prefix, char *rest, size_t size)
{
	FILE *file = fopen(path, "re");
	const char *found = NULL;
	char *line = NULL;
	size_t capacity = 0;

	rest[0] = '\0';
	if (file == NULL)
		return false;
	while (found == NULL && getline(&line, &capacity, file) > 0)
		found = after_prefix(line, prefix);
	if (found != NULL)
		snprintf(rest, size, "%.*s", (int)strcspn(found, "\n"), found);
	free(line);
	fclose(file);
	return found != NULL;
}

/* In audit mode, and after disarm, no job is refused. */
static bool is_enforcing(void)
{
	char mode[32];

	find_line(MODE_PATH, "", mode, sizeof(mode));
	return strcmp(mode, "audit") != 0 && strcmp(mode, "disarmed") != 0;
}

static bool environment_names_a_gpu(void)
{
	for (char **entry = environ; *entry != NULL; entry++) {
		/* The site chooses the case of "GPUs", and what stands here when there are none. */
		const char *ids = after_prefix(*entry, "_CONDOR_AssignedGPUs=");

		if (ids != NULL && (after_prefix(ids, "GPU-") || after_prefix(ids, "CUDA") ||
				    after_prefix(ids, "MIG-")))
			return true;
	}
	return false;
}

static bool machine_ad_counts_a_gpu(void)
{
	const char *path = getenv("_CONDOR_MACHINE_AD");
	char count[32];

	return path != NULL && find_line(path, "GPUs = ", count, sizeof(count)) &&
	       strtod(count, NULL) > 0;
}

static bool find_own_cgroup(char *path, size_t size)
{
	return find_line("/proc/self/cgroup", "0::", path, size);
}

/* A restart from a checkpoint has _CONDOR_JOB_PIDS too, but not this cgroup. */
static bool is_ssh_to_job(void)
{
	char path[PATH_MAX];

	if (!is_set(getenv("_CONDOR_JOB_PIDS")) || !find_own_cgroup(path, sizeof(path)))
		return false;
	return strcmp(basename(path), "sshd") == 0 || strcmp(basename(path), "sshd.scope") == 0;
}

/*
 * HTCondor puts a job into the last job's cgroup if it could not remove it. Until the daemon
 * has ended that job's lease, this one would inherit its GPUs.
 */
static bool cgroup_is_leased(void)
{
	char path[PATH_MAX] = CGROUP_MOUNT;
	char *relative = path + strlen(CGROUP_MOUNT);

	if (!find_own_cgroup(relative, sizeof(path) - strlen(CGROUP_MOUNT)))
		return false;
	for (char *slash; (slash = strrchr(relative, '/')) != NULL; *slash = '\0') {
		struct stat status;
		char id[32], rest[1];

		if (stat(path, &status) < 0)
			continue;
		snprintf(id, sizeof(id), "%llu\n", (unsigned long long)status.st_ino);
		if (find_line(LEASED_CGROUPS_PATH, id, rest, sizeof(rest)))
			return true;
	}
	return false;
}

/*
 * One request and its reply. Returns 0, or why there was no reply. It waits a second at a time,
 * so that disarm frees the jobs that a hung daemon holds up.
 */
static int exchange(char *reply, size_t size)
{
	const struct sockaddr_un address = { .sun_family = AF_UNIX, .sun_path = SOCKET_PATH };
	const struct timeval timeout = { .tv_sec = 1 };
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	int error = 0, waited = 0;
	size_t length = 0;
	char *end = NULL;

	if (fd < 0)
		return errno;
	if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    connect(fd, (const struct sockaddr *)&address, sizeof(address)) < 0 ||
	    send(fd, REQUEST, strlen(REQUEST), MSG_NOSIGNAL) < 0)
		error = errno;
	while (error == 0 && (end = memchr(reply, '\n', length)) == NULL) {
		ssize_t count = length < size ? recv(fd, reply + length, size - length, 0) : 0;

		if (count > 0)
			length += (size_t)count;
		else if (count == 0)
			error = length < size ? ECONNRESET : EMSGSIZE;
		else if (errno != EAGAIN && errno != EINTR) /* EINTR: the job was suspended */
			error = errno;
		else if (++waited >= (is_enforcing() ? ANSWER_SECONDS : OPTIONAL_ANSWER_SECONDS))
			error = ETIMEDOUT;
	}
	if (end != NULL)
		*end = '\0';
	close(fd);
	return error;
}

static int ask_daemon(char *reply, size_t size)
{
	const struct timespec pause = { .tv_nsec = RETRY_MILLISECONDS * 1000000L };
	int retries = RESTART_SECONDS * 1000 / RETRY_MILLISECONDS;

	while (is_enforcing()) {
		int error = exchange(reply, size);

		if (error == 0 || error == ETIMEDOUT || retries-- == 0)
			return error;
		nanosleep(&pause, NULL);
	}
	/* Still worth one try: a job that the daemon knows keeps its GPUs when enforcement resumes. */
	return exchange(reply, size);
}

/* Returns NULL if the job may start, or the reason why not. */
static const char *fence_job(void)
{
	static char reply[LINE_SIZE];
	const char *rest;
	int error = ask_daemon(reply, sizeof(reply));

	if (error != 0) {
		char failure[1024];

		find_line(FAILURE_PATH, "", failure, sizeof(failure));
		snprintf(reply, sizeof(reply), "the daemon does not answer on %s (%s)%s%s", SOCKET_PATH,
			 strerror(error), is_set(failure) ? "; it failed to start: " : "", failure);
	} else if ((rest = after_prefix(reply, "fenced ")) != NULL) {
		return setenv("CUDA_VISIBLE_DEVICES", rest, 1) == 0 ? NULL : strerror(errno);
	} else if (strcmp(reply, "pass") == 0) {
		return NULL;
	}
	if (!is_enforcing())
		return NULL;
	rest = after_prefix(reply, "refused ");
	return rest != NULL ? rest : reply;
}

/* Makes the starter requeue the job, with the reason in its log, instead of completing it. */
static _Noreturn void refuse(const char *what, const char *reason)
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

int main(int argc, char **argv)
{
	char *site_wrapper = getenv(SITE_WRAPPER);
	int error;

	if (argc < 2) {
		fputs("gpufence: HTCondor runs this with a job's command line. "
		      "See: gpufence integrate htcondor\n", stderr);
		return EXIT_REFUSED;
	}

	if (environment_names_a_gpu() || machine_ad_counts_a_gpu() || cgroup_is_leased()) {
		const char *reason = fence_job();

		/* Refusing condor_ssh_to_job, which joins a running job, would evict that job. */
		if (reason != NULL && is_ssh_to_job())
			fprintf(stderr, "gpufence: this session may get no GPU: %s\n", reason);
		else if (reason != NULL)
			refuse("cannot fence this job", reason);
	}

	if (is_set(site_wrapper)) {
		/* The starter sets both for us alone, and the site's wrapper may call us again. */
		unsetenv(SITE_WRAPPER);
		unsetenv("_CONDOR_AssignedDisk");
		argv[0] = site_wrapper;
		execv(site_wrapper, argv);
		refuse(site_wrapper, strerror(errno));
	}

	/* The job's own fault, which no other node would mend: it ends, as it would under env. */
	execv(argv[1], argv + 1);
	error = errno;
	fprintf(stderr, "gpufence: cannot run %s: %s\n", argv[1], strerror(error));
	return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
