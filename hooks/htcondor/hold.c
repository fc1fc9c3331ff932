/*
 * Has a job held because its executable cannot be run.
 *
 * HTCondor does that when its own exec fails, and with a wrapper its exec succeeds. So this tells
 * the starter through Chirp, the starter's next update tells the startd, and the policy that
 * `gpufence integrate` installs holds the job. No daemon of ours takes part.
 */
#define _GNU_SOURCE
#include "hold.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "../common/link.h"

enum {
	REPLY_SECONDS = 60,
	HOLD_SECONDS = 400, /* a starter's updates can be 300 apart */
	MOST_REASON_BYTES = 460, /* Chirp takes 993 for a value, and escapes can double it */
	LINE_SIZE = 4096,
};

void describe_exec_failure(const char *program, int error, char *text, size_t size)
{
	char line[PATH_MAX], cause[PATH_MAX + 64] = "";
	FILE *file = error == ENOENT ? fopen(program, "re") : NULL;

	/* The program is there, so what is missing is its interpreter. */
	if (file != NULL && fgets(line, sizeof(line), file) != NULL && strncmp(line, "#!", 2) == 0) {
		const char *name = line + 2 + strspn(line + 2, " \t");
		int length = (int)strcspn(name, " \t\r\n");

		snprintf(cause, sizeof(cause),
			 "invalid interpreter (%.*s%s) specified on first line of script ", length,
			 name, name[length] == '\r' ? ", with a carriage return" : "");
	}
	if (file != NULL)
		fclose(file);
	snprintf(text, size, "Failed to execute '%s': %s(errno=%d: '%s')", program, cause, error,
		 strerror(error));
}

static bool find_in_ad(const char *variable, const char *prefix, char *rest, size_t size)
{
	const char *path = getenv(variable);

	return path != NULL && find_line(path, prefix, rest, size);
}

/* The starter's address and its cookie are in a file of the job's. */
static int connect_to_starter(char cookie[static 128])
{
	const struct timeval timeout = { .tv_sec = REPLY_SECONDS };
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6 };
	struct sockaddr_in v4 = { .sin_family = AF_INET };
	char line[LINE_SIZE], host[64];
	unsigned short port;
	bool is_v4;
	int fd;

	if (!find_in_ad("_CONDOR_CHIRP_CONFIG", "", line, sizeof(line)) ||
	    sscanf(line, "%63s %hu %127s", host, &port, cookie) != 3)
		return -1;
	is_v4 = inet_pton(AF_INET, host, &v4.sin_addr) == 1;
	if (!is_v4 && inet_pton(AF_INET6, host, &v6.sin6_addr) != 1)
		return -1;
	v4.sin_port = v6.sin6_port = htons(port);
	if ((fd = socket(is_v4 ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)) < 0)
		return -1;
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
	if (is_v4 ? connect(fd, (struct sockaddr *)&v4, sizeof(v4)) :
		    connect(fd, (struct sockaddr *)&v6, sizeof(v6))) {
		close(fd);
		return -1;
	}
	return fd;
}

/* One request. The reply is a number on a line, which is negative for a failure. */
static bool chirp(int fd, const char *request, const char *argument)
{
	char line[LINE_SIZE], character = '-';
	int length = snprintf(line, sizeof(line), "%s %s\n", request, argument);
	bool has_succeeded;

	if (send(fd, line, (size_t)length, MSG_NOSIGNAL) != length || read(fd, &character, 1) != 1)
		return false;
	has_succeeded = character != '-';
	while (character != '\n')
		if (read(fd, &character, 1) != 1)
			return false;
	return has_succeeded;
}

/* As a ClassAd string, in one of Chirp's words. The job chose the text, so it is made inert. */
static void quote(const char *text, char word[static 2 * MOST_REASON_BYTES + 3])
{
	*word++ = '"';
	for (size_t i = 0; i < MOST_REASON_BYTES && text[i] != '\0'; i++) {
		bool is_inert = (unsigned char)text[i] >= ' ' && strchr("\"\\\x7f", text[i]) == NULL;

		if (text[i] == ' ')
			*word++ = '\\';
		*word++ = is_inert ? text[i] : '?';
	}
	strcpy(word, "\"");
}

void hold_job(const char *reason, int error)
{
	char rest[1], run[16], cookie[128], text[2 * MOST_REASON_BYTES + 3], ad[1024];
	bool has_told;
	int fd;

	if (!find_in_ad("_CONDOR_MACHINE_AD", "GpufenceHoldsJobs = true", rest, sizeof(rest)) ||
	    !find_in_ad("_CONDOR_JOB_AD", "NumShadowStarts = ", run, sizeof(run)) ||
	    (fd = connect_to_starter(cookie)) < 0)
		return;
	quote(reason, text);
	/* One attribute, so that no update has only a part of it. */
	snprintf(ad, sizeof(ad), "[Run=%s;Errno=%d;Reason=%s]", run, error, text);
	has_told = chirp(fd, "cookie", cookie);
	/* Again and again, since a starter forgets it when it makes an update that it cannot send. */
	for (int second = 0; has_told && second < HOLD_SECONDS; second++) {
		has_told = chirp(fd, "set_job_attr_delayed ChirpGpufenceFailure", ad);
		sleep(has_told);
	}
	close(fd);
}
