/* The site's own DOCKER, which does the work. */
#ifndef GPUFENCE_CLIENT_H
#define GPUFENCE_CLIENT_H

#define DOCKER_WRAPPER "gpufence-htcondor-docker"

/* Becomes it. Both lists end in NULL, and `first` goes between the command's name and the rest. */
_Noreturn void run_client(char **words, char **first);

/* "systemd" or "cgroupfs"; NULL if the engine does not say. */
const char *ask_cgroup_driver(void);

/* The site's DOCKER after that call. It is empty if it would need quoting. */
const char *plain_client(void);

#endif
