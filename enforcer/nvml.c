/*
 * A stand-in for libnvidia-ml.so.1, for simulated nodes. Like the real one it opens each device
 * node and leaves out what it may not open, so whatever uses it sees the fence.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define STATE_PATH "/dev/.sim/state"

enum { MOST_GPUS = 64, MOST_INSTANCES = 16, MOST_PROCESSES = 16, RESERVED_BYTES = 512 << 20 };
enum {
	SUCCESS = 0,
	INVALID_ARGUMENT = 2,
	NOT_FOUND = 6,
	INSUFFICIENT_SIZE = 7,
	DRIVER_NOT_LOADED = 9,
};

struct pci_info {
	char legacy_bus_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char bus_id[32];
};

struct memory {
	unsigned version;
	unsigned long long total, reserved, free, used;
};

struct process {
	unsigned pid;
	unsigned long long used;
	unsigned gi, ci;
};

/* What a handle points to. An instance has only the fields up to ci. */
struct device {
	char uuid[96];
	unsigned gi, ci;
	char address[16];
	unsigned minor;
	int error;
	unsigned long long used;
	bool has_mig;
	unsigned instance_count, process_count;
	struct device *instances;
	struct process processes[MOST_PROCESSES];
};

static struct device gpus[MOST_GPUS], instances[MOST_GPUS][MOST_INSTANCES];
static unsigned gpu_count, users;
static int held[1 + MOST_GPUS * (1 + 2 * MOST_INSTANCES)];
static size_t held_count;
static bool ignores_fence;

static bool hold(const char *stem, int number)
{
	char path[64];
	int fd;

	snprintf(path, sizeof(path), number < 0 ? "%s" : "%s%d", stem, number);
	fd = open(path, O_RDWR | O_NOCTTY | O_CLOEXEC);
	if (fd >= 0)
		held[held_count++] = fd;
	return fd >= 0 || ignores_fence;
}

static struct device *add_gpu(const char *line)
{
	struct device gpu = { .instances = instances[gpu_count % MOST_GPUS] };

	if (gpu_count == MOST_GPUS ||
	    sscanf(line, "gpu %15s %95s %u %d %llu", gpu.address, gpu.uuid, &gpu.minor, &gpu.error,
		   &gpu.used) != 5 ||
	    !hold("/dev/nvidia", (int)gpu.minor))
		return NULL;
	gpus[gpu_count] = gpu;
	return &gpus[gpu_count++];
}

static void add_to(struct device *gpu, const char *line)
{
	static const char capability[] = "/dev/nvidia-caps/nvidia-cap";
	struct device instance = { 0 };
	int gi_minor, ci_minor;
	struct process process = { .gi = ~0U, .ci = ~0U };

	if (sscanf(line, "process %u %llu", &process.pid, &process.used) == 2 &&
	    gpu->process_count < MOST_PROCESSES)
		gpu->processes[gpu->process_count++] = process;
	if (sscanf(line, "mig %95s %u %u %d %d", instance.uuid, &instance.gi, &instance.ci,
		   &gi_minor, &ci_minor) != 5)
		return;
	gpu->has_mig = true;
	if (gpu->instance_count < MOST_INSTANCES && hold(capability, gi_minor) &&
	    hold(capability, ci_minor))
		gpu->instances[gpu->instance_count++] = instance;
}

int nvmlInitWithFlags(unsigned flags)
{
	struct device *gpu = NULL;
	char line[256];
	unsigned seconds;
	FILE *state;

	(void)flags;
	if (users == 0) {
		if (!hold("/dev/nvidiactl", -1) || (state = fopen(STATE_PATH, "re")) == NULL)
			return DRIVER_NOT_LOADED;
		while (fgets(line, sizeof(line), state) != NULL)
			if (sscanf(line, "sleep %u", &seconds) == 1)
				sleep(seconds);
			else if (strcmp(line, "ignore the fence\n") == 0)
				ignores_fence = true;
			else if (strncmp(line, "gpu ", 4) == 0)
				gpu = add_gpu(line);
			else if (gpu != NULL)
				add_to(gpu, line);
		fclose(state);
	}
	users++;
	return SUCCESS;
}

int nvmlInit_v2(void)
{
	return nvmlInitWithFlags(0);
}

int nvmlShutdown(void)
{
	if (users > 0 && --users == 0) {
		while (held_count > 0)
			close(held[--held_count]);
		gpu_count = 0;
	}
	return SUCCESS;
}

const char *nvmlErrorString(int error)
{
	return error == SUCCESS ? "Success" : "Simulated error";
}

static int give(unsigned *place, unsigned value)
{
	*place = value;
	return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count)
{
	return give(count, gpu_count);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct device **device)
{
	if (index >= gpu_count)
		return INVALID_ARGUMENT;
	*device = &gpus[index];
	return gpus[index].error;
}

int nvmlDeviceGetUUID(const struct device *device, char *uuid, unsigned size)
{
	return (unsigned)snprintf(uuid, size, "%s", device->uuid) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetMinorNumber(const struct device *gpu, unsigned *minor)
{
	return give(minor, gpu->minor);
}

int nvmlDeviceGetPciInfo_v3(const struct device *gpu, struct pci_info *info)
{
	memset(info, 0, sizeof(*info));
	sscanf(gpu->address, "%x:%x:%x", &info->domain, &info->bus, &info->device);
	/* Wider than procfs has it, and in upper case. */
	snprintf(info->bus_id, sizeof(info->bus_id), "%08X:%02X:%02X.0", info->domain, info->bus,
		 info->device);
	return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(const struct device *gpu, struct memory *memory)
{
	memory->total = 40ULL << 30;
	memory->reserved = RESERVED_BYTES;
	memory->used = gpu->used;
	memory->free = memory->total - memory->reserved - memory->used;
	return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const struct device *gpu, unsigned *count,
					    struct process *processes)
{
	const unsigned room = *count;

	*count = gpu->process_count;
	if (room < *count)
		return INSUFFICIENT_SIZE;
	for (unsigned i = 0; i < *count; i++)
		processes[i] = gpu->processes[i];
	return SUCCESS;
}

int nvmlDeviceGetMigMode(const struct device *gpu, unsigned *current, unsigned *pending)
{
	*pending = gpu->has_mig;
	return give(current, gpu->has_mig);
}

int nvmlDeviceGetMaxMigDeviceCount(const struct device *gpu, unsigned *count)
{
	return give(count, gpu->has_mig ? MOST_INSTANCES : 0);
}

int nvmlDeviceGetMigDeviceHandleByIndex(const struct device *gpu, unsigned index,
					struct device **instance)
{
	if (index >= gpu->instance_count)
		return NOT_FOUND;
	*instance = &gpu->instances[index];
	return SUCCESS;
}

int nvmlDeviceGetGpuInstanceId(const struct device *instance, unsigned *id)
{
	return give(id, instance->gi);
}

int nvmlDeviceGetComputeInstanceId(const struct device *instance, unsigned *id)
{
	return give(id, instance->ci);
}
