/*
 * Preloaded in a container, so that Slurm runs on a host that also mounts cgroup v1: slurmd gives
 * up if /proc/PID/cgroup has more than its cgroup2 line. It then gets that line alone.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_slurm;

/* Before slurmstepd writes its title over its name. */
__attribute__((constructor)) static void note_program(void)
{
	is_slurm = fnmatch("slurm*", program_invocation_short_name, 0) == 0;
}

static int last_line_of(int fd)
{
	char text[16384] = "";
	const char *line = read(fd, text, sizeof(text) - 1) > 0 ? strstr(text, "\n0::") : NULL;
	int copy;

	if (line == NULL)
		return lseek(fd, 0, SEEK_SET) == 0 ? fd : -1;
	close(fd);
	copy = memfd_create("cgroup", MFD_CLOEXEC);
	return pwrite(copy, line + 1, strlen(line + 1), 0) < 0 ? -1 : copy;
}

int open(const char *path, int flags, ...)
{
	va_list rest;
	int fd;

	va_start(rest, flags);
	fd = (int)syscall(SYS_openat, AT_FDCWD, path, flags, va_arg(rest, mode_t));
	va_end(rest);
	if (fd < 0 || !is_slurm)
		return fd;
	return fnmatch("/proc/*/cgroup", path, FNM_PATHNAME) == 0 ? last_line_of(fd) : fd;
}
