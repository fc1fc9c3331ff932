/* What the daemon has lately learnt about the site's Docker client. */
#ifndef GPUFENCE_RECENT_H
#define GPUFENCE_RECENT_H

#include <limits.h>
#include <stdbool.h>

struct recent {
	char client[PATH_MAX];
	char driver[16];
};

/* False unless the file is about this kind of starter, and still holds. */
bool read_recent(const char *path, const char *starter, struct recent *recent);

#endif
