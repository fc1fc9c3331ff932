"""Compiles shim.c into gpufence_bpf._shim when the package is built."""

from pathlib import Path

from cffi import FFI

ffi = FFI()
ffi.cdef("""
    #define BPF_MAP_LOOKUP_ELEM ...
    #define BPF_MAP_UPDATE_ELEM ...
    #define BPF_MAP_DELETE_ELEM ...
    #define BPF_MAP_GET_NEXT_KEY ...
    #define BPF_PROG_TYPE_CGROUP_DEVICE ...
    #define BPF_PROG_TYPE_RAW_TRACEPOINT ...
    #define BPF_PROG_TYPE_TRACING ...
    #define BPF_CGROUP_DEVICE ...
    #define BPF_TRACE_ITER ...
    #define BPF_F_QUERY_EFFECTIVE ...
    #define BPF_F_ALLOW_MULTI ...

    struct bpf_map_info { uint32_t type, id, key_size, value_size; ...; };
    struct bpf_prog_info { uint32_t id, nr_map_ids; uint64_t map_ids; char name[...]; ...; };

    int map_create(const char *, uint32_t, uint32_t, uint32_t, uint32_t);
    int map_element(int, int, const void *, void *);
    int program_load(const char *, uint32_t, uint32_t, uint32_t, const void *, uint32_t,
                     const char *, char *, uint32_t);
    int program_run(int, uint64_t, uint64_t, uint32_t *);
    int iterator_link_create(int, uint32_t);
    int iterator_create(int);
    int device_programs(int, uint32_t, uint32_t *, uint32_t, uint32_t *);
    int program_open(uint32_t);
    int device_link_create(int, int);
    int link_update(int, int);
    int link_detach(int);
    int link_describe(int, uint32_t *, uint64_t *);
    int object_pin(int, const char *);
    int object_get(const char *);
    int object_info(int, void *, uint32_t);
""")
ffi.set_source("gpufence_bpf._shim", Path(__file__).with_name("shim.c").read_text())
