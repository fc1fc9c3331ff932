#define _GNU_SOURCE
#include "eviction.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../../common/link.h"
#include "../ask.h"

/* It is ignored by default, so it cannot harm a wrapper that has just become the site's client. */
#define EVICTED SIGURG

static void on_eviction(int number)
{
	(void)number;
	stop_asking();
}

void stop_asking_if_evicted(void)
{
	signal(EVICTED, on_eviction);
}

static bool has_our_name(int pid)
{
	char path[64], ours[32], its[32];

	snprintf(path, sizeof(path), "/proc/%d/comm", pid);
	return find_line("/proc/self/comm", "", ours, sizeof(ours)) &&
	       find_line(path, "", its, sizeof(its)) && strcmp(ours, its) == 0;
}

/* Both are children of the job's starter. */
void pass_eviction_on(void)
{
	char path[64];
	FILE *siblings;
	int pid;

	snprintf(path, sizeof(path), "/proc/%d/task/%d/children", getppid(), getppid());
	if ((siblings = fopen(path, "re")) == NULL)
		return;
	while (fscanf(siblings, "%d", &pid) == 1)
		if (has_our_name(pid))
			kill(pid, EVICTED);
	fclose(siblings);
}
