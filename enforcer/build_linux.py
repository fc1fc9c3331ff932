"""Compiles gpufence.node._linux, the system calls that Python 3.10 lacks."""

from cffi import FFI

ffi = FFI()
ffi.cdef("""
    int mount(const char *, const char *, const char *, unsigned long, const void *);
    int umount2(const char *, int);
    int unshare(int);
    int setns(int, int);
    int inotify_init1(int);
    int inotify_add_watch(int, const char *, uint32_t);
    int inotify_rm_watch(int, int);
    int setfsuid(unsigned int);
    int setfsgid(unsigned int);
    int set_parent_death_signal(int);
    int drop_capability(int);
    int effective_access(const char *, int);
    int64_t cached_character_device(int, const char *);
    #define BATCH ...
    int next_character_devices(int, int64_t *, int *);
    int compare_descriptor_tables(int, int);
    int open_cgroup(int, uint64_t);
    int open_process(int);
    int signal_process(int, int);
    int64_t uid_of_name(const char *, char *, size_t);
""")
ffi.set_source(
    "gpufence.node._linux",
    """
    #include <dirent.h>
    #include <errno.h>
    #include <fcntl.h>
    #include <linux/kcmp.h>
    #include <pwd.h>
    #include <sched.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/fsuid.h>
    #include <sys/inotify.h>
    #include <sys/mount.h>
    #include <sys/prctl.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    static int set_parent_death_signal(int number)
    {
        return prctl(PR_SET_PDEATHSIG, (unsigned long)number);
    }

    static int drop_capability(int number)
    {
        return prctl(PR_CAPBSET_DROP, (unsigned long)number);
    }

    /* Not libc's faccessat, which may answer from the file's mode without asking the kernel. */
    static int effective_access(const char *path, int mode)
    {
        return (int)syscall(__NR_faccessat2, AT_FDCWD, path, mode, AT_EACCESS);
    }

    /* Only its link's text tells. The mode and the filesystem spare most files that call. */
    static int is_dma_buf(int directory, const char *path, const struct statx *file)
    {
        static const char name[] = "/dmabuf:";
        char start[sizeof(name) - 1];

        return file->stx_dev_major == 0 && (file->stx_mode & ~S_IFREG) == (S_IRUSR | S_IWUSR) &&
               readlinkat(directory, path, start, sizeof(start)) == sizeof(start) &&
               memcmp(start, name, sizeof(start)) == 0;
    }

    /*
     * (major << 32 | minor), with major 4096 for a dma-buf; 0 for any other kind of file; or -1.
     * It asks no file server.
     */
    static int64_t cached_character_device(int directory, const char *path)
    {
        struct statx file;

        if (statx(directory, path, AT_STATX_DONT_SYNC | AT_NO_AUTOMOUNT, STATX_TYPE, &file) < 0)
            return -1;
        if (!S_ISCHR(file.stx_mode))
            return is_dma_buf(directory, path, &file) ? (int64_t)4096 << 32 : 0;
        return (int64_t)file.stx_rdev_major << 32 | file.stx_rdev_minor;
    }

    /*
     * Goes on through /proc/PID/fd. It writes descriptor and device, in pairs, for those that are
     * character devices. Returns 0 at the end. The shortest entry has 24 bytes.
     */
    #define BATCH 256
    static int next_character_devices(int directory, int64_t *pairs, int *count)
    {
        _Alignas(struct dirent64) char entries[24 * BATCH];
        int size = (int)syscall(__NR_getdents64, directory, entries, sizeof(entries));

        *count = 0;
        for (int at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)(entries + at);
            int is_descriptor = entry->d_name[0] != '.';
            int64_t device = is_descriptor ? cached_character_device(directory, entry->d_name) : 0;

            if (device > 0) { /* less: closed since, or on a broken mount */
                pairs[(*count)++] = atoi(entry->d_name);
                pairs[(*count)++] = device;
            }
            at += entry->d_reclen;
        }
        return size;
    }

    static int compare_descriptor_tables(int one, int other)
    {
        return (int)syscall(__NR_kcmp, one, other, KCMP_FILES, 0UL, 0UL);
    }

    /* Python has these two only if it was built with headers that do, and conda's is not. */
    static int open_process(int pid)
    {
        return (int)syscall(__NR_pidfd_open, pid, 0U);
    }

    static int signal_process(int pidfd, int number)
    {
        return (int)syscall(__NR_pidfd_send_signal, pidfd, number, NULL, 0U);
    }

    /* A uid, or -1 with errno set. Unlike Python's pwd, that tells a failure from no such user. */
    static int64_t uid_of_name(const char *name, char *room, size_t size)
    {
        struct passwd entry, *found = NULL;

        errno = getpwnam_r(name, &entry, room, size, &found);
        return found ? (int64_t)found->pw_uid : -1;
    }

    /* A cgroup's id is its file handle. */
    static int open_cgroup(int mount, uint64_t id)
    {
        enum { FILEID_KERNFS = 0xfe };
        union {
            struct file_handle handle;
            char room[sizeof(struct file_handle) + sizeof(id)];
        } name = { .handle = { .handle_bytes = sizeof(id), .handle_type = FILEID_KERNFS } };

        memcpy(name.handle.f_handle, &id, sizeof(id));
        return open_by_handle_at(mount, &name.handle, O_PATH | O_DIRECTORY | O_CLOEXEC);
    }
    """,
)
