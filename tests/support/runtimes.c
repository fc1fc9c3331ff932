/*
 * Stand-ins for CUDA's driver library and for HIP, on a simulated node. They count the GPUs whose
 * files they can open. FAULT can be "sees-all", "leaks", "exclusive" or "broken".
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STATE "/dev/.sim/state"
#define ALIAS(name, of) extern __typeof__(of) name __attribute__((alias(#of)))

enum { NO_DEVICE = 100 };
static char addresses[16][16];
static int count;
static unsigned char filling;

static int has_fault(const char *name)
{
	return getenv("FAULT") != NULL && strcmp(getenv("FAULT"), name) == 0;
}

static void add(const char *address, const char *path)
{
	if (open(path, O_RDWR | O_NOCTTY) >= 0 || has_fault("sees-all"))
		snprintf(addresses[count++], sizeof(*addresses), "%.15s", address);
}

int cuInit(unsigned flags)
{
	FILE *state = fopen(STATE, "r");
	char line[256], address[16], path[32];
	unsigned minor;
	int instances = 0, open_instances = 0;

	while (!has_fault("broken") && fgets(line, sizeof(line), state) != NULL)
		if (sscanf(line, "gpu %15s %*s %u", address, &minor) == 2) {
			snprintf(path, sizeof(path), "/dev/nvidia%u", minor);
			add(address, path);
		} else if (sscanf(line, "mig %*s %*u %*u %*u %u", &minor) == 1) {
			snprintf(line, sizeof(line), "/dev/nvidia-caps/nvidia-cap%u", minor);
			instances++;
			open_instances += open(line, O_RDONLY | O_NOCTTY) >= 0;
		}
	if (instances > 0 && open_instances == 0 && !has_fault("sees-all"))
		count = 0;
	fclose(state);
	return flags != 0 || count == 0 ? NO_DEVICE : 0;
}

int hipInit(unsigned flags)
{
	const char *visible = getenv("ROCR_VISIBLE_DEVICES");
	char path[64], owner[64];

	for (int number = 128; number < 140; number++) {
		snprintf(path, sizeof(path), "/sys/class/drm/renderD%d/device", number);
		memset(owner, 0, sizeof(owner));
		if (readlink(path, owner, sizeof(owner) - 1) > 0) {
			snprintf(path, sizeof(path), "/dev/dri/renderD%d", number);
			add(strrchr(owner, '/') + 1, path);
		}
	}
	if (visible != NULL) { /* a number, or the UUID of the one GPU that is fenced and open */
		memmove(addresses[0], addresses[*visible == 'G' ? count - 1 : atoi(visible)], 16);
		count = 1;
	}
	return flags != 0 || count == 0 ? NO_DEVICE : 0;
}

int cuDeviceGetCount(int *result)
{
	*result = count;
	return 0;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return ordinal >= count;
}

int cuDeviceGetPCIBusId(char *text, int size, int device)
{
	return snprintf(text, size, "%s", addresses[device]) >= size;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
	*value = has_fault("exclusive") ? 3 : 0;
	return attribute != 20 || device >= count;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
	*context = addresses[device];
	return 0;
}

int cuCtxSetCurrent(void *context)
{
	return context != addresses[0];
}

int hipSetDevice(int device)
{
	return device >= count;
}

/* The stand-in for NVML then lists this process, and with "leaks" the memory for good. */
int cuMemAlloc_v2(uint64_t *memory, size_t size)
{
	char command[256];

	snprintf(command, sizeof(command),
		 "sed -i -E 's/^(gpu %s .*) 0$/\\1 %zu\\nprocess %d %zu/' " STATE, addresses[0],
		 has_fault("leaks") ? size : 0, getpid(), size);
	*memory = 1ULL << 40;
	return system(command);
}

int cuMemsetD8_v2(uint64_t memory, unsigned char value, size_t size)
{
	filling = value;
	return memory != 1ULL << 40 || size == 0;
}

int cuMemcpyDtoH_v2(unsigned char *copy, uint64_t memory, size_t size)
{
	memset(copy, filling, size);
	return memory < 1ULL << 40;
}

ALIAS(hipGetDeviceCount, cuDeviceGetCount);
ALIAS(hipDeviceGet, cuDeviceGet);
ALIAS(hipDeviceGetPCIBusId, cuDeviceGetPCIBusId);
ALIAS(hipMalloc, cuMemAlloc_v2);
ALIAS(hipMemsetD8, cuMemsetD8_v2);
ALIAS(hipMemcpyDtoH, cuMemcpyDtoH_v2);
