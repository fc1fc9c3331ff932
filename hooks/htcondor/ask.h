/* What both wrappers do: ask the daemon for a job's lease, or send the job back to the queue. */
#ifndef GPUFENCE_ASK_H
#define GPUFENCE_ASK_H

#include <stdbool.h>
#include <stddef.h>

#define CANNOT_FENCE "cannot fence this job"

enum {
	RESTART_SECONDS = 5, /* rides out a restart of the daemon */
	OUTAGE_SECONDS = 600,
	EXIT_REFUSED = 125,
	EXIT_CANNOT_RUN = 126,
	EXIT_NOT_FOUND = 127,
};

bool is_set(const char *value);

/* Whether a job would lose work by going back to the queue. The argument reads its environment. */
bool has_work_to_lose(char *(*variable)(const char *name));

/*
 * Waits that long for a daemon that is down. Returns false if no reply came, and the buffer then
 * says why. The fields are JSON, each after a comma.
 */
bool ask_daemon(const char *operation, const char *fields, int patience_seconds, char *reply,
		size_t size);

/* Ends that wait. A signal handler may call it. */
void stop_asking(void);
bool has_stopped_asking(void);

/* The reason in a reply that grants nothing. */
const char *reason_in(char *reply);

/* Makes the starter requeue the job, with the reason in its log. Call it as the job. */
_Noreturn void refuse(const char *what, const char *reason);

#endif
