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
    int effective_access(const char *, int);
""")
ffi.set_source(
    "gpufence.node._linux",
    """
    #include <fcntl.h>
    #include <sched.h>
    #include <sys/fsuid.h>
    #include <sys/inotify.h>
    #include <sys/mount.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    static int set_parent_death_signal(int number)
    {
        return prctl(PR_SET_PDEATHSIG, (unsigned long)number);
    }

    /* Not libc's faccessat, which may answer from the file's mode without asking the kernel. */
    static int effective_access(const char *path, int mode)
    {
        return (int)syscall(__NR_faccessat2, AT_FDCWD, path, mode, AT_EACCESS);
    }
    """,
)
