/*
 * HTCondor's USER_JOB_WRAPPER: asks the daemon to fence this job, then becomes the job.
 *
 * It runs as the job's user in the job's environment, so it is static (LD_PRELOAD would run
 * before main) and it has no say: a job that fools it or skips it just gets no GPU.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ask.h"
#include "cron.h"
#include "hold.h"
#include "../common/link.h"
#include "../common/mode.h"

#define LEASED_CGROUPS_PATH RUN_DIRECTORY "/leased-cgroups"
#define CGROUP_MOUNT "/sys/fs/cgroup" /* HTCondor knows no other */
#define SITE_WRAPPER "GPUFENCE_SITE_WRAPPER"

enum { LINE_SIZE = 16384 };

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

/* As condor_execute_slot1@host does. A unit such as condor@2.service has no underscore. */
static bool names_a_slot(const char *cgroup)
{
	return fnmatch("*_*@*", cgroup, 0) == 0;
}

/*
 * For a job in a container, sshd can run beside the starter, where no lease applies. It needs
 * none: it only relays, to a shell that the starter begins in the container. A job can have the
 * same arguments, as an interactive one does, but its cgroup is named after its SLOT@HOST.
 */
static bool is_ssh_beside_job(char **arguments)
{
	char path[PATH_MAX];

	for (; *arguments != NULL; arguments++)
		if (strstr(*arguments, "/.condor_ssh_to_job_") != NULL)
			return find_own_cgroup(path, sizeof(path)) && !names_a_slot(path);
	return false;
}

/* sshd clears the environment, and the session's shell reads the job's back from a file. */
static void tell_ssh_session(char **arguments, const char *variable, const char *value)
{
	for (; *arguments != NULL; arguments++) {
		const char *name = strrchr(*arguments, '/');
		char path[PATH_MAX];
		int fd;

		if (name == NULL || strcmp(name, "/sshd_config") != 0)
			continue;
		snprintf(path, sizeof(path), "%.*s/env.sh", (int)(name - *arguments), *arguments);
		if ((fd = open(path, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC)) >= 0) {
			if (value != NULL)
				dprintf(fd, "export %s='%s'\n", variable, value);
			else
				dprintf(fd, "unset %s\n", variable);
			close(fd);
		}
	}
}

/* With no value, it is removed. */
static int set_variable(char **arguments, const char *variable, const char *value)
{
	/* The starter has already copied its own value to where a container takes it from. */
	static const char *const prefixes[] = { "", "APPTAINERENV_", "SINGULARITYENV_" };

	for (size_t i = 0; i < sizeof(prefixes) / sizeof(*prefixes); i++) {
		char name[64];

		snprintf(name, sizeof(name), "%s%s", prefixes[i], variable);
		if (value == NULL)
			unsetenv(name);
		else if ((i == 0 || getenv(name) != NULL) && setenv(name, value, 1) < 0)
			return -1;
	}
	if (is_ssh_to_job())
		tell_ssh_session(arguments, variable, value);
	return 0;
}

/* CUDA's list, and for AMD's GPUs a space and ROCm's. HIP's own lists would filter that again. */
static int set_visible_devices(char **arguments, char *lists)
{
	char *rocm = strchr(lists, ' ');

	if (rocm != NULL) {
		*rocm++ = '\0';
		set_variable(arguments, "HIP_VISIBLE_DEVICES", NULL);
		set_variable(arguments, "GPU_DEVICE_ORDINAL", NULL);
		if (set_variable(arguments, "ROCR_VISIBLE_DEVICES", rocm) < 0)
			return -1;
	}
	return set_variable(arguments, "CUDA_VISIBLE_DEVICES", lists);
}

/* One list or two, of nothing but ids: a session's shell reads them. */
static bool are_lists(const char *text)
{
	static const char characters[] = ALPHANUMERIC ",:./-";

	text += strspn(text, characters);
	if (*text == ' ')
		text += 1 + strspn(text + 1, characters);
	return *text == '\0';
}

/* Returns NULL if the job may start, or the reason why not. */
static const char *fence_job(char **arguments, int patience_seconds)
{
	static char reply[LINE_SIZE];
	const char *rest;

	if (ask_daemon("fence-htcondor-job", "", patience_seconds, reply, sizeof(reply))) {
		if ((rest = after_prefix(reply, "fenced ")) != NULL && are_lists(rest))
			return set_visible_devices(arguments, reply + (rest - reply)) == 0 ?
				       NULL : strerror(errno);
		if (strcmp(reply, "pass") == 0)
			return NULL;
	}
	return is_enforcing() ? reason_in(reply) : NULL;
}

/* A new GPU job is better off on another node. But START would let one without GPUs straight back. */
static int seconds_to_await_daemon(bool has_gpus)
{
	bool loses_nothing = has_gpus && !has_work_to_lose(getenv);

	return loses_nothing || is_ssh_to_job() ? RESTART_SECONDS : OUTAGE_SECONDS;
}

int main(int argc, char **argv)
{
	char *site_wrapper = getenv(SITE_WRAPPER), failure[LINE_SIZE];
	bool has_gpus;
	int error;

	if (argc < 2) {
		fputs("gpufence: HTCondor runs this with a job's command line. "
		      "See: gpufence integrate htcondor\n", stderr);
		return EXIT_REFUSED;
	}
	if (strcmp(argv[1], CRON_OPTION) == 0)
		run_cron();

	has_gpus = environment_names_a_gpu() || machine_ad_counts_a_gpu();
	if (((has_gpus && !is_ssh_beside_job(argv)) || cgroup_is_leased()) && !is_off()) {
		const char *reason = fence_job(argv, seconds_to_await_daemon(has_gpus));

		/* Refusing condor_ssh_to_job, which joins a running job, would evict that job. */
		if (reason != NULL && is_ssh_to_job())
			fprintf(stderr, "gpufence: this session may get no GPU: %s\n", reason);
		else if (reason != NULL)
			refuse(CANNOT_FENCE, reason);
	}

	if (is_set(site_wrapper)) {
		/* The starter sets both for us alone, and the site's wrapper may call us again. */
		unsetenv(SITE_WRAPPER);
		unsetenv("_CONDOR_AssignedDisk");
		argv[0] = site_wrapper;
		execv(site_wrapper, argv);
		refuse(site_wrapper, strerror(errno));
	}

	/* The job's own fault, which no other node would mend. Unless it is held, it ends. */
	execv(argv[1], argv + 1);
	error = errno;
	describe_exec_failure(argv[1], error, failure, sizeof(failure));
	fprintf(stderr, "gpufence: %s\n", failure);
	if (!is_ssh_to_job())
		hold_job(failure, error);
	return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
