/* A hook's end of the daemon's socket, and the files that speak while the daemon cannot. */
#ifndef GPUFENCE_LINK_H
#define GPUFENCE_LINK_H

#include <stdbool.h>
#include <stddef.h>

#define RUN_DIRECTORY "/run/gpufence"
#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

/* What follows the prefix, whatever its case; NULL if the text starts otherwise. */
const char *after_prefix(const char *text, const char *prefix);

/* Copies the rest of a file's first line that starts with the prefix; nothing if there is none. */
bool find_line(const char *path, const char *prefix, char *rest, size_t size);

struct link {
	int fd;
	size_t length; /* of what has been read and not yet returned */
	char buffer[16384];
};

/*
 * Each returns 0 or an errno. Close the link whatever they return. A daemon that is at work breaks
 * the silence every 5 seconds.
 */
int link_request(struct link *link, const char *operation, const char *fields);
int link_read_line(struct link *link, int silence_seconds, char *line, size_t size);
void link_close(struct link *link);

void link_describe_failure(int error, char *text, size_t size);

#endif
