/* Reads the file that the daemon's docker_client.py writes. Any doubt means asking afresh. */
#define _GNU_SOURCE
#include "recent.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

enum { LINE_SIZE = 2 * PATH_MAX };

/* Without its newline. False for a line that has none, or is too long. */
static bool next_line(FILE *file, char *line, int size)
{
	char *end = fgets(line, size, file) != NULL ? strchr(line, '\n') : NULL;

	if (end != NULL)
		*end = '\0';
	return end != NULL;
}

/* "FROM UNTIL", as Unix times. The first keeps a clock that steps back from extending it. */
static bool includes_now(const char *line)
{
	char *rest;
	long long from = strtoll(line, &rest, 10), now = time(NULL);

	return from <= now && now < strtoll(rest, NULL, 10);
}

/* "NANOSECONDS PATH", with 0 for a file that did not exist. */
static bool is_unchanged(const char *line)
{
	const char *path = strchr(line, ' ');
	struct stat status;

	if (path == NULL)
		return false;
	if (stat(path + 1, &status) < 0)
		return line[0] == '0';
	return strtoll(line, NULL, 10) == status.st_ctim.tv_sec * 1000000000LL + status.st_ctim.tv_nsec;
}

bool read_recent(const char *path, const char *starter, struct recent *recent)
{
	FILE *file = fopen(path, "re");
	char line[LINE_SIZE];
	bool holds;

	if (file == NULL)
		return false;
	holds = next_line(file, line, LINE_SIZE) && strcmp(line, starter) == 0 &&
		next_line(file, line, LINE_SIZE) && includes_now(line) &&
		next_line(file, recent->client, sizeof(recent->client)) &&
		next_line(file, recent->driver, sizeof(recent->driver));
	while (holds && (holds = next_line(file, line, LINE_SIZE)) && strcmp(line, "end") != 0)
		holds = is_unchanged(line);
	fclose(file);
	return holds;
}
