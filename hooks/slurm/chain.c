#define _GNU_SOURCE
#include "chain.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../common/link.h"

#define CHAIN_MARK "#gpufence-chain"
#define COPY_MARK "#gpufence-copy"
#define BLANKS " \t\r\n\v\f"

enum { DEEPEST_INCLUDE = 16 };

static bool file_may_chain(const char *path, const char *conf, const char *key, int depth);

/* As in Slurm, a relative name is beside slurm.conf. One with %c is not found, and so in doubt. */
static bool include_may_chain(const char *name, const char *conf, const char *key, int depth)
{
	const char *slash = strrchr(conf, '/');
	int folder_length = *name != '/' && slash != NULL ? (int)(slash + 1 - conf) : 0;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%.*s%.*s", folder_length, conf,
		 (int)strcspn(name, BLANKS "#"), name);
	return file_may_chain(path, conf, key, depth - 1);
}

/* Its first word tells a line's kind, unless that is cut off or has odd characters beside it. */
static bool line_may_chain(const char *line, const char *conf, const char *key, int depth)
{
	const char *word = line + strspn(line, BLANKS), *rest = after_prefix(word, CHAIN_MARK);
	const char *end = word + strspn(word, ALPHANUMERIC);

	if (rest != NULL) {
		rest += strspn(rest, BLANKS);
		end = rest + strspn(rest, ALPHANUMERIC);
		return end == rest || after_prefix(rest, key) != NULL;
	}
	if (*word == '#' || *word == '\0')
		return after_prefix(word, COPY_MARK) != NULL;
	if (after_prefix(word, "include") == end && strspn(end, BLANKS) > 0)
		return include_may_chain(end + strspn(end, BLANKS), conf, key, depth);
	return *end == '\\' || strchr("=" BLANKS, *end) == NULL;
}

static bool file_may_chain(const char *path, const char *conf, const char *key, int depth)
{
	FILE *file = depth > 0 ? fopen(path, "re") : NULL;
	bool is_possible = file == NULL;
	size_t capacity = 0;
	char *line = NULL;

	while (!is_possible && getline(&line, &capacity, file) > 0)
		is_possible = line_may_chain(line, conf, key, depth);
	free(line);
	if (file != NULL) {
		is_possible |= ferror(file) != 0;
		fclose(file);
	}
	return is_possible;
}

bool may_chain(const char *conf, const char *key)
{
	return file_may_chain(conf, conf, key, DEEPEST_INCLUDE);
}
