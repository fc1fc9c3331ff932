/*
 * Slurm's Prolog or Epilog, as HOOK says, for the usual job: one that needs nothing, or whose
 * request the daemon grants at once. Starting Python takes as long as Slurm takes for a whole job.
 *
 * It decides nothing else. In any doubt it becomes the hook in Python, which does the rest.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/link.h"
#include "../common/mode.h"
#include "chain.h"

#define FULL_HOOK "gpufence-slurm-hook"
#define NUMBERINGS RUN_DIRECTORY "/slurm"
#define OTHER_GRES RUN_DIRECTORY "/slurm-gres"
#define NVIDIA_GPUS "/proc/driver/nvidia/gpus"
#define IS_PROLOG (strcmp(HOOK, "prolog") == 0)
#define SUCCESS "{\"version\": 1, \"ok\": true"

enum { PATIENCE_MILLISECONDS = 200, LONGEST_VALUE = 512, EXIT_NOT_FOUND = 127 };

static const char *node, *job, *sluid, *positions, *uid, *conf;

/* NULL if it has a character that would need quoting, or if it is needed and empty. */
static const char *plain_variable(const char *name, bool is_needed)
{
	const char *value = getenv(name) != NULL ? getenv(name) : "";
	size_t length = strspn(value, ALPHANUMERIC "/.,_+-");
	bool is_plain = value[length] == '\0' && length <= LONGEST_VALUE;

	return is_plain && (length > 0 || !is_needed) ? value : NULL;
}

static bool read_variables(void)
{
	node = plain_variable("SLURMD_NODENAME", true);
	job = plain_variable("SLURM_JOB_ID", true);
	sluid = plain_variable("SLURM_JOB_SLUID", false);
	positions = plain_variable("SLURM_JOB_GPUS", false);
	uid = plain_variable("SLURM_JOB_UID", IS_PROLOG);
	conf = plain_variable("SLURM_CONF", true);
	return node && job && sluid && positions && uid && conf;
}

/* Whether a directory has an entry whose name is the stem and then the mark. */
static bool has_entry(const char *path, const char *stem, const char *mark)
{
	DIR *directory = opendir(path);
	const struct dirent *entry;
	bool is_found = false;

	while (directory != NULL && !is_found && (entry = readdir(directory)) != NULL) {
		const char *rest = after_prefix(entry->d_name, stem);

		is_found = entry->d_name[0] != '.' && rest != NULL && after_prefix(rest, mark);
	}
	if (directory != NULL)
		closedir(directory);
	return is_found;
}

/* A lease can be there without GPUs in the variable. So can a GPU under another GRES name. */
static bool may_concern_the_daemon(void)
{
	char folder[LONGEST_VALUE + sizeof("job_")];

	snprintf(folder, sizeof(folder), "job_%s", job);
	return has_entry(NUMBERINGS, folder, "@") || has_entry(NUMBERINGS, sluid, "@") ||
	       (IS_PROLOG && has_entry(OTHER_GRES, node, ""));
}

/* The reply stays unread, for the full hook. */
static bool is_success_soon(int fd)
{
	const char *success = IS_PROLOG ? SUCCESS "}\n" : SUCCESS ", \"problem\": null}\n";
	struct pollfd answer = { .fd = fd, .events = POLLIN };
	char reply[128] = "";

	return poll(&answer, 1, PATIENCE_MILLISECONDS) > 0 &&
	       recv(fd, reply, sizeof(reply) - 1, MSG_PEEK) > 0 && strcmp(reply, success) == 0;
}

static int send_request(struct link *link)
{
	char fields[8 * LONGEST_VALUE];

	snprintf(fields, sizeof(fields),
		 ", \"node\": \"%s\", \"conf\": \"%s\", \"job_id\": \"%s\", \"sluid\": \"%s\""
		 ", \"positions\": \"%s\"%s%s",
		 node, conf, job, sluid, positions, IS_PROLOG ? ", \"uid\": " : "",
		 IS_PROLOG ? uid : "");
	return link_request(link, "slurm-" HOOK, fields);
}

/* `asked_on` is a connection on which the request has been sent, or -1. */
static _Noreturn void become_full_hook(int asked_on, bool has_arguments)
{
	char self[PATH_MAX] = "", path[PATH_MAX + sizeof(FULL_HOOK)] = FULL_HOOK, descriptor[16];
	char *words[] = { path, HOOK, has_arguments ? "--help" : descriptor, NULL };

	snprintf(descriptor, sizeof(descriptor), "%d", asked_on);
	if (asked_on >= 0)
		fcntl(asked_on, F_SETFD, 0);
	if (readlink("/proc/self/exe", self, sizeof(self) - 1) > 0) {
		snprintf(path, sizeof(path), "%s/" FULL_HOOK, dirname(self));
		execv(path, words);
	}
	fprintf(stderr, "gpufence: cannot run %s: %s\n", path, strerror(errno));
	exit(EXIT_NOT_FOUND);
}

int main(int argc, char **argv)
{
	static struct link link;

	(void)argv;
	if (argc > 1 || !read_variables() || may_chain(conf, HOOK))
		become_full_hook(-1, argc > 1);
	if (*positions == '\0' || is_off()) {
		if (may_concern_the_daemon())
			become_full_hook(-1, false);
		return 0;
	}
	if (!has_entry(NVIDIA_GPUS, "", "") || send_request(&link) != 0)
		become_full_hook(-1, false);
	if (!is_success_soon(link.fd))
		become_full_hook(link.fd, false);
	return 0;
}
