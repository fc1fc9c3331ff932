/* bpf(2), one function per command. Each returns -1 and sets errno on failure. */
#include <linux/bpf.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Some kernels write results past the end of an attr from older headers. */
union attr {
	union bpf_attr bpf;
	char room[512];
};

#define ZEROED_ATTR(name) \
	union attr name;  \
	memset(&name, 0, sizeof(name))

static uint64_t address(const void *pointer)
{
	return (uint64_t)(uintptr_t)pointer;
}

static int bpf(enum bpf_cmd command, union attr *attr)
{
	return (int)syscall(__NR_bpf, command, attr, sizeof(*attr));
}

static int map_create(const char *name, uint32_t type, uint32_t key_size, uint32_t value_size,
		      uint32_t max_entries)
{
	ZEROED_ATTR(attr);

	memcpy(attr.bpf.map_name, name, strnlen(name, BPF_OBJ_NAME_LEN - 1));
	attr.bpf.map_type = type;
	attr.bpf.key_size = key_size;
	attr.bpf.value_size = value_size;
	attr.bpf.max_entries = max_entries;
	return bpf(BPF_MAP_CREATE, &attr);
}

/* Lookup, update, delete and get-next-key share one layout. */
static int map_element(int command, int map, const void *key, void *value_or_next_key)
{
	ZEROED_ATTR(attr);

	attr.bpf.map_fd = (uint32_t)map;
	attr.bpf.key = address(key);
	attr.bpf.value = address(value_or_next_key);
	return bpf((enum bpf_cmd)command, &attr);
}

/* `target` is the type id of the kernel function that an iterator stands for, or 0. */
static int program_load(const char *name, uint32_t type, uint32_t attach_type, uint32_t target,
			const void *code, uint32_t instructions, const char *license, char *log,
			uint32_t log_size)
{
	ZEROED_ATTR(attr);

	memcpy(attr.bpf.prog_name, name, strnlen(name, BPF_OBJ_NAME_LEN - 1));
	attr.bpf.prog_type = type;
	attr.bpf.expected_attach_type = attach_type;
	attr.bpf.attach_btf_id = target;
	attr.bpf.insns = address(code);
	attr.bpf.insn_cnt = instructions;
	attr.bpf.license = address(license);
	attr.bpf.log_buf = address(log);
	attr.bpf.log_size = log_size;
	attr.bpf.log_level = log != NULL;
	return bpf(BPF_PROG_LOAD, &attr);
}

/* Runs a tracepoint's program once, attached to nothing. */
static int program_run(int program, uint64_t first, uint64_t second, uint32_t *result)
{
	const uint64_t arguments[] = { first, second };
	ZEROED_ATTR(attr);

	attr.bpf.test.prog_fd = (uint32_t)program;
	attr.bpf.test.ctx_in = address(arguments);
	attr.bpf.test.ctx_size_in = sizeof(arguments);
	if (bpf(BPF_PROG_TEST_RUN, &attr) < 0)
		return -1;
	*result = attr.bpf.test.retval;
	return 0;
}

/* Over one thread, or with 0 over all. Kernels before 6.1 ignore the thread. */
static int iterator_link_create(int program, uint32_t thread)
{
	ZEROED_ATTR(attr);

	attr.bpf.link_create.prog_fd = (uint32_t)program;
	attr.bpf.link_create.attach_type = BPF_TRACE_ITER;
	attr.bpf.link_create.iter_info = address(&thread);
	attr.bpf.link_create.iter_info_len = sizeof(thread);
	return bpf(BPF_LINK_CREATE, &attr);
}

static int iterator_create(int link)
{
	ZEROED_ATTR(attr);

	attr.bpf.iter_create.link_fd = (uint32_t)link;
	return bpf(BPF_ITER_CREATE, &attr);
}

/* Returns how many ids it wrote. */
static int device_programs(int cgroup, uint32_t query_flags, uint32_t *ids, uint32_t capacity,
			   uint32_t *attach_flags)
{
	ZEROED_ATTR(attr);

	attr.bpf.query.target_fd = (uint32_t)cgroup;
	attr.bpf.query.attach_type = BPF_CGROUP_DEVICE;
	attr.bpf.query.query_flags = query_flags;
	attr.bpf.query.prog_ids = address(ids);
	attr.bpf.query.prog_cnt = capacity;
	if (bpf(BPF_PROG_QUERY, &attr) < 0)
		return -1;
	*attach_flags = attr.bpf.query.attach_flags;
	return (int)attr.bpf.query.prog_cnt;
}

static int program_open(uint32_t id)
{
	ZEROED_ATTR(attr);

	attr.bpf.prog_id = id;
	return bpf(BPF_PROG_GET_FD_BY_ID, &attr);
}

static int device_link_create(int program, int cgroup)
{
	ZEROED_ATTR(attr);

	attr.bpf.link_create.prog_fd = (uint32_t)program;
	attr.bpf.link_create.target_fd = (uint32_t)cgroup;
	attr.bpf.link_create.attach_type = BPF_CGROUP_DEVICE;
	return bpf(BPF_LINK_CREATE, &attr);
}

static int link_update(int link, int program)
{
	ZEROED_ATTR(attr);

	attr.bpf.link_update.link_fd = (uint32_t)link;
	attr.bpf.link_update.new_prog_fd = (uint32_t)program;
	return bpf(BPF_LINK_UPDATE, &attr);
}

static int link_detach(int link)
{
	ZEROED_ATTR(attr);

	attr.bpf.link_detach.link_fd = (uint32_t)link;
	return bpf(BPF_LINK_DETACH, &attr);
}

static int object_pin(int object, const char *path)
{
	ZEROED_ATTR(attr);

	attr.bpf.bpf_fd = (uint32_t)object;
	attr.bpf.pathname = address(path);
	return bpf(BPF_OBJ_PIN, &attr);
}

static int object_get(const char *path)
{
	ZEROED_ATTR(attr);

	attr.bpf.pathname = address(path);
	return bpf(BPF_OBJ_GET, &attr);
}

static int object_info(int object, void *info, uint32_t size)
{
	ZEROED_ATTR(attr);

	attr.bpf.info.bpf_fd = (uint32_t)object;
	attr.bpf.info.info = address(info);
	attr.bpf.info.info_len = size;
	return bpf(BPF_OBJ_GET_INFO_BY_FD, &attr);
}

/* The cgroup id is 0 once the link is detached. */
static int link_describe(int link, uint32_t *program_id, uint64_t *cgroup_id)
{
	struct bpf_link_info info;

	memset(&info, 0, sizeof(info));
	if (object_info(link, &info, sizeof(info)) < 0)
		return -1;
	*program_id = info.prog_id;
	*cgroup_id = info.type == BPF_LINK_TYPE_CGROUP ? info.cgroup.cgroup_id : 0;
	return 0;
}
