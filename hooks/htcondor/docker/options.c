#include "options.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

struct option {
	const char *name; /* not ended by a NUL */
	size_t name_length;
	char *value; /* NULL if it takes none */
	size_t words;
};

static bool is_named(const struct option *option, const char *name)
{
	return strlen(name) == option->name_length &&
	       strncmp(option->name, name, option->name_length) == 0;
}

static bool takes_no_value(const char *word)
{
	static const char *const switches[] = {
		"--detach",	    "--disable-content-trust", "--init",	"--interactive",
		"--no-healthcheck", "--oom-kill-disable",      "--privileged",	"--publish-all",
		"--quiet",	    "--read-only",	       "--rm",		"--tty",
		"--use-api-socket",
	};

	for (size_t i = 0; i < sizeof(switches) / sizeof(*switches); i++)
		if (strcmp(word, switches[i]) == 0)
			return true;
	/* A short option with more letters is several switches, or has its value attached. */
	return word[1] != '-' && (word[2] != '\0' || strchr("diPqt", word[1]) != NULL);
}

/* Returns false where the options end. */
static bool read_option(char **words, struct option *option)
{
	char *word = words[0];

	if (word == NULL || word[0] != '-' || word[1] == '\0' || strcmp(word, "--") == 0)
		return false;
	*option = (struct option){ word, strcspn(word, "="), NULL, 1 };
	if (word[1] == 'e') {
		option->name = "--env";
		option->name_length = strlen("--env");
		option->value = word[2] == '\0' ? words[1] : word + 2 + (word[2] == '=');
		option->words += word[2] == '\0' && words[1] != NULL;
	} else if (word[option->name_length] == '=') {
		option->value = word + option->name_length + 1;
	} else if (!takes_no_value(word) && words[1] != NULL && strncmp(words[1], "--", 2) != 0) {
		option->value = words[1];
		option->words = 2;
	}
	return true;
}

char *find_option(char **words, const char *name, const char *prefix)
{
	struct option option;
	char *found = NULL;

	for (; read_option(words, &option); words += option.words)
		if (is_named(&option, name) && option.value != NULL &&
		    strncmp(option.value, prefix, strlen(prefix)) == 0)
			found = option.value + strlen(prefix);
	return found;
}

static bool replaces(const char *ours, const struct option *theirs)
{
	const char *value = ours + strcspn(ours, "=") + 1;
	size_t variable_length = strcspn(value, "=");

	if (theirs->value == NULL || (size_t)(value - 1 - ours) != theirs->name_length ||
	    strncmp(ours, theirs->name, theirs->name_length) != 0)
		return false;
	if (is_named(theirs, "--env"))
		return strcspn(theirs->value, "=") == variable_length &&
		       strncmp(theirs->value, value, variable_length) == 0;
	return !is_named(theirs, "--device") && !is_named(theirs, "--volume");
}

void remove_replaced(char **words, const char *ours)
{
	struct option option;
	char **kept = words;

	while (strchr(ours, '=') != NULL && read_option(words, &option)) {
		if (!replaces(ours, &option)) {
			memmove(kept, words, option.words * sizeof(*words));
			kept += option.words;
		}
		words += option.words;
	}
	while ((*kept++ = *words++) != NULL)
		;
}
