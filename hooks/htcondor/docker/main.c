/*
 * HTCondor's DOCKER: has the daemon lease a cgroup for a GPU job, and puts its container there.
 *
 * The arguments carry the job's text. They decide only whether to ask, and none reaches the daemon:
 * a job that fools this wrapper just gets no GPU.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../ask.h"
#include "../../common/link.h"
#include "../../common/mode.h"
#include "client.h"
#include "eviction.h"
#include "options.h"

#define PATH_IN_CONTAINER "/." DOCKER_WRAPPER
#define REFUSAL "GPUFENCE_REFUSAL"

enum { LINE_SIZE = 16384 };

static char **options; /* the words after the command's name */

static char *job_variable(const char *name)
{
	char prefix[64];

	snprintf(prefix, sizeof(prefix), "%s=", name);
	return find_option(options, "--env", prefix);
}

/* The starter passes this device for every slot that has AssignedGPUs. */
static bool slot_has_gpus(void)
{
	return find_option(options, "--device", "/dev/nvidiactl") != NULL;
}

static _Noreturn void run_with(char **words, char **ours)
{
	for (char **option = ours; *option != NULL; option++)
		remove_replaced(options, *option);
	run_client(words, ours);
}

/*
 * HTCondor holds a job whose `create` fails, and only the job's user can have it requeued. So the
 * container is made, with this program in place of the job.
 */
static _Noreturn void create_to_refuse(char **words, const char *reason)
{
	static char self[PATH_MAX], volume[2 * PATH_MAX], variable[2 * LINE_SIZE];
	char *ours[] = { volume, variable, "--entrypoint=" PATH_IN_CONTAINER, NULL };

	if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
		refuse(CANNOT_FENCE, reason);
	self[strcspn(self, " ")] = '\0'; /* an upgrade adds " (deleted)" */
	snprintf(volume, sizeof(volume), "--volume=%s:%s:ro", self, PATH_IN_CONTAINER);
	snprintf(variable, sizeof(variable), "--env=%s=%s", REFUSAL, reason);
	run_with(words, ours);
}

/* The reply is the options that the container needs, with a space between each two. */
static _Noreturn void create_in_lease(char **words, char *granted)
{
	static char *ours[LINE_SIZE / 2 + 1];
	size_t count = 0;

	for (char *word = strtok(granted, " "); word != NULL; word = strtok(NULL, " "))
		ours[count++] = word;
	run_with(words, ours);
}

/* It returns if the job is to start with no lease. */
static void create_with_gpus(char **words)
{
	static char reply[LINE_SIZE];
	const char *driver = ask_cgroup_driver();
	int patience_seconds = has_work_to_lose(job_variable) ? OUTAGE_SECONDS : RESTART_SECONDS;
	char fields[PATH_MAX + 64];
	bool is_answered;

	/* Even with no driver: the daemon may know it, and else keeps the job from coming back. */
	snprintf(fields, sizeof(fields), ", \"driver\": \"%s\", \"client\": \"%s\"",
		 driver != NULL ? driver : "", plain_client());
	is_answered = ask_daemon("fence-htcondor-container", fields, patience_seconds, reply,
				 sizeof(reply));
	if (has_stopped_asking() && is_enforcing())
		create_to_refuse(words, "it was evicted while it waited for its GPUs");
	if (is_answered && after_prefix(reply, "options ") != NULL)
		create_in_lease(words, reply + strlen("options "));
	if (is_enforcing())
		create_to_refuse(words, reason_in(reply));
}

/* condor_ssh_to_job would set the job's variables again, with the host's numbers. */
static void keep_containers_gpu_lists(void)
{
	remove_replaced(options, "--env=CUDA_VISIBLE_DEVICES");
	remove_replaced(options, "--env=ROCR_VISIBLE_DEVICES");
	remove_replaced(options, "--env=HIP_VISIBLE_DEVICES");
	remove_replaced(options, "--env=GPU_DEVICE_ORDINAL");
}

int main(int argc, char **argv)
{
	const char *reason = getenv(REFUSAL), *command = argc > 1 ? argv[1] : "";
	char *nothing[] = { NULL };

	if (reason != NULL)
		refuse(CANNOT_FENCE, reason);
	options = argv + (argc > 1 ? 2 : argc);
	stop_asking_if_evicted();
	if (strcmp(command, "create") == 0 && slot_has_gpus() && !is_off())
		create_with_gpus(argv + 1);
	else if (strcmp(command, "kill") == 0)
		pass_eviction_on();
	else if (strcmp(command, "exec") == 0)
		keep_containers_gpu_lists();
	run_client(argv + (argc > 0), nothing);
}
