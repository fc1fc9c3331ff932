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

#include "link.h"

enum { RETRY_MILLISECONDS = 500, SILENCE_SECONDS = 15, LINE_SIZE = 4096 };

static void make_inert(char *text)
{
	for (; *text != '\0'; text++)
		if (*text < ' ' || *text > '~' || strchr("\"\\$", *text) != NULL)
			*text = '?';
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
	const char *refusal = NULL;
	char line[LINE_SIZE];
	bool has_relayed = false;
	int error = link_request(&link, "watch-htcondor-ad");

	while (error == 0 &&
	       (error = link_read_line(&link, SILENCE_SECONDS, line, sizeof(line))) == 0 &&
	       (refusal = after_prefix(line, "refused ")) == NULL) {
		publish(line);
		has_relayed = true;
	}
	link_close(&link);
	if (refusal != NULL)
		snprintf(problem, size, "%s", refusal);
	else
		link_describe_failure(error, problem, size);
	return has_relayed;
}

_Noreturn void run_cron(void)
{
	const struct timespec pause = { .tv_nsec = RETRY_MILLISECONDS * 1000000L };
	static char ad[2 * LINE_SIZE], last_ad[sizeof(ad)];

	prctl(PR_SET_PDEATHSIG, (unsigned long)SIGKILL);
	for (;; nanosleep(&pause, NULL)) {
		char problem[LINE_SIZE], mode[32];
		bool has_relayed = relay(problem, sizeof(problem));

		read_mode(mode, sizeof(mode));
		make_inert(mode);
		make_inert(problem);
		snprintf(ad, sizeof(ad),
			 "GpufenceReady = %s\nGpufenceMode = \"%s\"\nGpufenceProblem = \"%s\"\n"
			 "GpufencePausedUsers = \"\"\n- update:true",
			 is_enforcing() ? "false" : "true", mode, problem);
		if (has_relayed || strcmp(ad, last_ad) != 0)
			publish(strcpy(last_ad, ad));
	}
}
