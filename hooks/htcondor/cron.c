/*
 * The startd's cron job: passes on each ad that the daemon sends, and speaks for one that is down.
 * It is part of the wrapper so that it runs wherever jobs can, with no Python that "condor" may
 * be unable to read.
 */
#define _GNU_SOURCE
#include "cron.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "../common/link.h"
#include "../common/mode.h"

#define PREFIX "Gpufence"
#define END_OF_AD "- update:true"

enum { RETRY_MILLISECONDS = 500, SILENCE_SECONDS = 15, LINE_SIZE = 4096 };

static bool is_inert(char character)
{
	return character >= ' ' && character <= '~' && strchr("\"\\$", character) == NULL;
}

static void make_inert(char *text)
{
	for (; *text != '\0'; text++)
		if (!is_inert(*text))
			*text = '?';
}

/* An ad's end, or any attribute of ours with a plain value: a newer daemon may have more. */
static bool is_part_of_ad(const char *line)
{
	const char *value;

	if (strncmp(line, PREFIX, strlen(PREFIX)) != 0)
		return strcmp(line, END_OF_AD) == 0;
	value = after_prefix(line + strspn(line, ALPHANUMERIC "_"), " = ");
	if (value == NULL || *value == '\0')
		return false;
	if (*value != '"')
		return value[strspn(value, ALPHANUMERIC "_.-")] == '\0';
	for (value++; is_inert(*value);)
		value++;
	return strcmp(value, "\"") == 0;
}

static void publish(const char *text)
{
	if (puts(text) < 0 || fflush(stdout) != 0)
		exit(EXIT_FAILURE);
}

/* Until the daemon is lost, and then says how. Returns whether it passed anything on. */
static bool relay(char *problem, size_t size)
{
	static struct link link;
	const char *refusal;
	char line[LINE_SIZE];
	bool has_relayed = false;
	int error = link_request(&link, "watch-htcondor-ad", "");

	while (error == 0 &&
	       (error = link_read_line(&link, SILENCE_SECONDS, line, sizeof(line))) == 0 &&
	       is_part_of_ad(line)) {
		publish(line);
		has_relayed = true;
	}
	link_close(&link);
	if (error != 0)
		link_describe_failure(error, problem, size);
	else if ((refusal = after_prefix(line, "refused ")) != NULL)
		snprintf(problem, size, "%s", refusal);
	else
		snprintf(problem, size, "the daemon sent no ad, but: %.200s", line);
	return has_relayed;
}

_Noreturn void run_cron(void)
{
	const struct timespec pause = { .tv_nsec = RETRY_MILLISECONDS * 1000000L };
	static char ad[2 * LINE_SIZE], last_ad[sizeof(ad)];

	prctl(PR_SET_PDEATHSIG, (unsigned long)SIGKILL);
	for (;; nanosleep(&pause, NULL)) {
		char problem[LINE_SIZE];
		bool has_relayed = relay(problem, sizeof(problem));

		make_inert(problem);
		snprintf(ad, sizeof(ad),
			 "GpufenceReady = %s\nGpufenceMode = \"%s\"\nGpufenceProblem = \"%s\"\n"
			 "GpufencePausedUsers = \"\"\n" END_OF_AD,
			 is_enforcing() ? "false" : "true", mode_name(), is_off() ? "" : problem);
		if (has_relayed || strcmp(ad, last_ad) != 0)
			publish(strcpy(last_ad, ad));
	}
}
