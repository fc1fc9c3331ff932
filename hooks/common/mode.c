#define _GNU_SOURCE
#include "mode.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "link.h"

#define IN_FORCE_PATH RUN_DIRECTORY "/mode"	 /* since this boot */
#define REMEMBERED_PATH "/var/lib/gpufence/mode" /* the last that was in force */
#define CONFIGURATION_PATH "/etc/gpufence/gpufence.toml"

enum mode { DISARMED, OFF, AUDIT, ENFORCE, UNKNOWN, UNREADABLE }; /* the mildest first */
static const char *const names[] = { "disarmed", "off", "audit", "enforce" };

static enum mode word_in(const char *path)
{
	char word[32];

	if (!find_line(path, "", word, sizeof(word)))
		return UNKNOWN;
	for (enum mode mode = DISARMED; mode < ENFORCE; mode++)
		if (strcmp(word, names[mode]) == 0)
			return mode;
	return ENFORCE;
}

static enum mode named_on(const char *line)
{
	line += strspn(line, " \t\"'\xef\xbb\xbf");
	if (strncmp(line, "mode", strlen("mode")) != 0)
		return UNKNOWN;
	line += strlen("mode");
	line += strspn(line, " \t\"'");
	if (*line++ != '=')
		return UNKNOWN;
	line += strspn(line, " \t\"'");
	for (enum mode mode = OFF; mode <= ENFORCE; mode++)
		if (strncmp(line, names[mode], strlen(names[mode])) == 0 &&
		    !islower((unsigned char)line[strlen(names[mode])]))
			return mode;
	return UNKNOWN;
}

/* The mode that the configuration names, whatever else is wrong with it. */
static enum mode named_in(const char *path)
{
	enum mode mode = UNKNOWN;
	struct stat status;
	size_t capacity = 0;
	char *line = NULL;
	FILE *file;

	errno = 0;
	if (stat(path, &status) < 0 || !S_ISREG(status.st_mode) || (file = fopen(path, "re")) == NULL)
		return errno == EACCES ? UNREADABLE : UNKNOWN;
	while (mode == UNKNOWN && getline(&line, &capacity, file) > 0)
		mode = named_on(line);
	free(line);
	fclose(file);
	return mode;
}

/* Before the daemon's first start, a job is refused only if nothing says otherwise. */
static enum mode read_mode(void)
{
	enum mode mode = word_in(IN_FORCE_PATH), named;

	if (mode != UNKNOWN)
		return mode;
	mode = word_in(REMEMBERED_PATH);
	named = named_in(CONFIGURATION_PATH);
	/* No daemon has ever run here, and the file that only root can read may well say "audit". */
	if (mode == UNKNOWN && named == UNREADABLE)
		return AUDIT;
	mode = named < mode ? named : mode;
	return mode < ENFORCE ? mode : ENFORCE;
}

const char *mode_name(void)
{
	return names[read_mode()];
}

bool is_enforcing(void)
{
	return read_mode() == ENFORCE;
}

bool is_off(void)
{
	return read_mode() == OFF;
}
