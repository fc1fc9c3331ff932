#define _GNU_SOURCE
#include "link.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#include "mode.h"

#define SOCKET_PATH RUN_DIRECTORY "/socket"
#define FAILURE_PATH RUN_DIRECTORY "/failure"

enum { UNENFORCED_SECONDS = 7 }; /* an answer is optional then: one heartbeat, and a little */

const char *after_prefix(const char *text, const char *prefix)
{
	size_t length = strlen(prefix);

	return strncasecmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool find_line(const char *path, const char *prefix, char *rest, size_t size)
{
	FILE *file = fopen(path, "re");
	const char *found = NULL;
	char *line = NULL;
	size_t capacity = 0;

	rest[0] = '\0';
	if (file == NULL)
		return false;
	while (found == NULL && getline(&line, &capacity, file) > 0)
		found = after_prefix(line, prefix);
	if (found != NULL)
		snprintf(rest, size, "%.*s", (int)strcspn(found, "\n"), found);
	free(line);
	fclose(file);
	return found != NULL;
}

int link_request(struct link *link, const char *operation, const char *fields)
{
	const struct sockaddr_un address = { .sun_family = AF_UNIX, .sun_path = SOCKET_PATH };
	const struct timeval timeout = { .tv_sec = 1 };
	char request[8192];

	snprintf(request, sizeof(request), "{\"version\": 1, \"op\": \"%s\"%s}\n", operation,
		 fields);
	link->length = 0;
	link->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (link->fd < 0 ||
	    setsockopt(link->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    setsockopt(link->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
	    connect(link->fd, (const struct sockaddr *)&address, sizeof(address)) < 0)
		return errno;
	/* It may have refused us unheard, and said why. */
	if (send(link->fd, request, strlen(request), MSG_NOSIGNAL) < 0 && errno != EPIPE)
		return errno;
	return 0;
}

static void drop(struct link *link, size_t count)
{
	link->length -= count;
	memmove(link->buffer, link->buffer + count, link->length);
}

/* A NUL would hide the rest of the line, and other control characters would reach the job's log. */
static int take_line(struct link *link, size_t length, char *line, size_t size)
{
	if (length >= size)
		return EMSGSIZE;
	for (size_t i = 0; i < length; i++)
		line[i] = iscntrl((unsigned char)link->buffer[i]) ? '?' : link->buffer[i];
	line[length] = '\0';
	drop(link, length + 1);
	return 0;
}

/* It waits a second at a time, so that disarm frees the jobs that a hung daemon holds up. */
int link_read_line(struct link *link, int silence_seconds, char *line, size_t size)
{
	int silent = 0;

	for (;;) {
		const char *end;
		ssize_t count;

		while (link->length > 0 && link->buffer[0] == ' ')
			drop(link, 1);
		if ((end = memchr(link->buffer, '\n', link->length)) != NULL)
			return take_line(link, (size_t)(end - link->buffer), line, size);
		if (link->length == sizeof(link->buffer))
			return EMSGSIZE;

		count = recv(link->fd, link->buffer + link->length,
			     sizeof(link->buffer) - link->length, 0);
		if (count > 0) {
			link->length += (size_t)count;
			silent = 0;
		} else if (count == 0) {
			return ECONNRESET;
		} else if (errno != EAGAIN && errno != EINTR) { /* EINTR: the job was suspended */
			return errno;
		} else if (++silent >= (is_enforcing() ? silence_seconds : UNENFORCED_SECONDS)) {
			return ETIMEDOUT;
		}
	}
}

void link_close(struct link *link)
{
	if (link->fd >= 0)
		close(link->fd);
}

void link_describe_failure(int error, char *text, size_t size)
{
	char failure[1024];

	find_line(FAILURE_PATH, "", failure, sizeof(failure));
	snprintf(text, size, "the daemon does not answer on %s (%s)%s%s", SOCKET_PATH,
		 strerror(error), failure[0] != '\0' ? "; it failed to start: " : "", failure);
}
