/* The node's mode, with or without a daemon. gpufence_hooks/modes.py reads the same files. */
#ifndef GPUFENCE_MODE_H
#define GPUFENCE_MODE_H

#include <stdbool.h>

/* "disarmed", "off", "audit" or "enforce". */
const char *mode_name(void);

/* In any other mode, no job is refused. */
bool is_enforcing(void);

/* Then jobs pass through, and the daemon is not asked. */
bool is_off(void);

#endif
