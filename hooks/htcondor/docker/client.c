#define _GNU_SOURCE
#include "client.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../ask.h"
#include "../../common/link.h"
#include "recent.h"

#define LAST_GOOD_PATH "/var/lib/gpufence/htcondor-docker"
#define RECENT_PATH RUN_DIRECTORY "/htcondor-docker"
#define USUAL_CLIENT "/usr/bin/docker"

enum { OUTPUT_SIZE = 65536 };

static char *client;

static _Noreturn void fail(int status, const char *what, const char *why)
{
	fprintf(stderr, "gpufence: %s: %s\n", what, why);
	exit(status);
}

/* Runs a program, with one more variable if that is given. Returns its exit status. */
static int read_output(char **words, char *variable, char *output, size_t size)
{
	int ends[2], status = 0;
	FILE *stream;
	pid_t child;

	if (pipe2(ends, O_CLOEXEC) < 0 || (child = fork()) < 0)
		fail(EXIT_CANNOT_RUN, words[0], strerror(errno));
	if (child == 0) {
		dup2(ends[1], STDOUT_FILENO);
		dup2(ends[1], STDERR_FILENO);
		if (variable == NULL || putenv(variable) == 0)
			execvp(words[0], words);
		printf("cannot run %s: %s", words[0], strerror(errno));
		exit(EXIT_NOT_FOUND);
	}
	close(ends[1]);
	if ((stream = fdopen(ends[0], "r")) == NULL)
		fail(EXIT_CANNOT_RUN, words[0], strerror(errno));
	output[fread(output, 1, size - 1, stream)] = '\0';
	fclose(stream);
	waitpid(child, &status, 0);
	return status;
}

/* A starter has its slot's type as its local name, and a setting can be for that type alone. */
static char *local_name_of_parent(void)
{
	char path[64], *word = NULL, *found = NULL;
	size_t capacity = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/cmdline", getppid());
	if ((file = fopen(path, "re")) == NULL)
		return NULL;
	while (found == NULL && getdelim(&word, &capacity, '\0', file) > 0)
		if (strcmp(word, "-local-name") == 0 && getdelim(&word, &capacity, '\0', file) > 0)
			found = word;
	fclose(file);
	return found;
}

/* What the daemon has just read for another job of this startd and slot type, or NULL. */
static struct recent *recent_settings(void)
{
	static struct recent recent;
	const char *name = local_name_of_parent();
	char path[64], startd[32], starter[256];

	snprintf(path, sizeof(path), "/proc/%d/status", getppid());
	find_line(path, "PPid:\t", startd, sizeof(startd));
	snprintf(starter, sizeof(starter), "%s %s", startd, name != NULL ? name : "");
	return read_recent(RECENT_PATH, starter, &recent) ? &recent : NULL;
}

/*
 * DOCKER can have no arguments, so the site's own value is read from the configuration, without
 * gpufence's lines. A starter reads its configuration only once, so its job must outlive a later
 * edit: it then goes on with the value that the daemon or `integrate` last saved.
 */
static char *find_client(const char *command)
{
	static char output[OUTPUT_SIZE], last_good[PATH_MAX];
	char *name = local_name_of_parent(), *last_line;
	char *words[] = { "condor_config_val", "-subsystem", "STARTER", "DOCKER", NULL, NULL, NULL };
	struct recent *recent = recent_settings();
	size_t length;

	if (recent != NULL)
		return strdup(recent->client);
	if (name != NULL) {
		words[3] = "-local-name";
		words[4] = name;
		words[5] = "DOCKER";
	}
	if (read_output(words, "GPUFENCE_SKIP_OWN_LINES=true", output, sizeof(output)) != 0) {
		bool is_startds_test = strcmp(command, "-v") == 0;

		if (is_startds_test && after_prefix(output, "Not defined") != NULL)
			fail(EXIT_CANNOT_RUN, "the site has no DOCKER", output);
		if (find_line(LAST_GOOD_PATH, "", last_good, sizeof(last_good)))
			return last_good;
		/* No container begins round the site's own client, which may guard what it may do. */
		if (!is_startds_test && strcmp(command, "create") != 0 && strcmp(command, "run") != 0)
			return USUAL_CLIENT;
		fail(EXIT_CANNOT_RUN, "cannot read the site's own DOCKER", output);
	}
	if ((length = strlen(output)) > 0 && output[length - 1] == '\n')
		output[length - 1] = '\0';
	return (last_line = strrchr(output, '\n')) != NULL ? last_line + 1 : output;
}

static size_t count_of(char **words)
{
	size_t count = 0;

	while (words[count] != NULL)
		count++;
	return count;
}

static char **command_line(char **words, char **first)
{
	size_t at = 0, count = count_of(words) + count_of(first);
	char **line = calloc(count + 3, sizeof(*line)), *program;

	program = client = client != NULL ? client : find_client(*words != NULL ? *words : "");
	if (line == NULL || program == NULL)
		fail(EXIT_CANNOT_RUN, DOCKER_WRAPPER, strerror(errno));
	if (strcmp(basename(program), DOCKER_WRAPPER) == 0)
		fail(EXIT_CANNOT_RUN, "DOCKER names this wrapper outside gpufence's lines",
		     "delete that line, and run: gpufence integrate htcondor --write");
	/* The one form with two words that HTCondor knows. */
	if (strncmp(program, "sudo ", strlen("sudo ")) == 0) {
		line[at++] = "/usr/bin/sudo";
		program += strlen("sudo");
		program += strspn(program, " \t");
	}
	line[at++] = program;
	if (*words != NULL)
		line[at++] = *words++;
	while (*first != NULL)
		line[at++] = *first++;
	while (*words != NULL)
		line[at++] = *words++;
	return line;
}

_Noreturn void run_client(char **words, char **first)
{
	char **line = command_line(words, first);

	execvp(line[0], line);
	fail(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, line[0], strerror(errno));
}

/* By a plain `info`, which HTCondor runs too, so that a site's wrapper knows it. */
const char *ask_cgroup_driver(void)
{
	static char output[OUTPUT_SIZE];
	char *words[] = { "info", NULL };
	const struct recent *recent = recent_settings();

	if (recent != NULL) {
		client = strdup(recent->client);
		return recent->driver;
	}
	if (read_output(command_line(words, words + 1), NULL, output, sizeof(output)) != 0)
		return NULL;
	if (strstr(output, "Cgroup Driver: systemd") || strstr(output, "cgroupManager: systemd"))
		return "systemd";
	if (strstr(output, "Cgroup Driver: cgroupfs") || strstr(output, "cgroupManager: cgroupfs"))
		return "cgroupfs";
	return NULL;
}

const char *plain_client(void)
{
	size_t length = client != NULL ? strspn(client, ALPHANUMERIC "/._- ") : PATH_MAX;

	return length < PATH_MAX && client[length] == '\0' ? client : "";
}
