#ifndef GPUFENCE_HOLD_H
#define GPUFENCE_HOLD_H

#include <stddef.h>

/* Words why a program could not be executed, as HTCondor itself would. */
void describe_exec_failure(const char *program, int error, char *text, size_t size);

/* Has the job put on hold, which ends this process. It returns if that cannot be done. */
void hold_job(const char *reason, int error);

#endif
