/* usage: open_loop FILE COUNT. Prints the nanoseconds that one open and close take. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

int main(int argc, char **argv)
{
	int count = argc == 3 ? atoi(argv[2]) : 1;
	double began = now();

	for (int i = 0; i < count; i++) {
		if (close(open(argv[1], O_RDWR | O_NOCTTY)) < 0) {
			fprintf(stderr, "cannot open %s\n", argv[1]);
			return 1;
		}
	}
	printf("%f\n", (now() - began) / count);
	return 0;
}
