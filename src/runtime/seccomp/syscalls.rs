//! System call names in byte order, and each ABI's numbers in the same order.
//!
//! Generated from the kernel's headers by `tools/syscall-table`. Do not edit.

#[cfg(any(test, target_arch = "x86_64", target_arch = "x86"))]
#[rustfmt::skip]
pub mod x86 {
    pub const NAMES: &str = "\
        _llseek _newselect _sysctl accept accept4 access acct add_key adjtimex afs_syscall alarm arch_prctl bdflush \
        bind bpf break brk cachestat capget capset chdir chmod chown chown32 chroot clock_adjtime clock_adjtime64 \
        clock_getres clock_getres_time64 clock_gettime clock_gettime64 clock_nanosleep clock_nanosleep_time64 \
        clock_settime clock_settime64 clone clone3 close close_range connect copy_file_range creat create_module \
        delete_module dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_pwait epoll_pwait2 \
        epoll_wait epoll_wait_old eventfd eventfd2 execve execveat exit exit_group faccessat faccessat2 fadvise64 \
        fadvise64_64 fallocate fanotify_init fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown fchown32 fchownat \
        fcntl fcntl64 fdatasync fgetxattr file_getattr file_setattr finit_module flistxattr flock fork fremovexattr \
        fsconfig fsetxattr fsmount fsopen fspick fstat fstat64 fstatat64 fstatfs fstatfs64 fsync ftime ftruncate \
        ftruncate64 futex futex_requeue futex_time64 futex_wait futex_waitv futex_wake futimesat get_kernel_syms \
        get_mempolicy get_robust_list get_thread_area getcpu getcwd getdents getdents64 getegid getegid32 geteuid \
        geteuid32 getgid getgid32 getgroups getgroups32 getitimer getpeername getpgid getpgrp getpid getpmsg getppid \
        getpriority getrandom getresgid getresgid32 getresuid getresuid32 getrlimit getrusage getsid getsockname \
        getsockopt gettid gettimeofday getuid getuid32 getxattr getxattrat gtty idle init_module inotify_add_watch \
        inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents \
        io_pgetevents_time64 io_setup io_submit io_uring_enter io_uring_register io_uring_setup ioctl ioperm iopl \
        ioprio_get ioprio_set ipc kcmp kexec_file_load kexec_load keyctl kill landlock_add_rule \
        landlock_create_ruleset landlock_restrict_self lchown lchown32 lgetxattr link linkat listen listmount listns \
        listxattr listxattrat llistxattr lock lookup_dcookie lremovexattr lseek lsetxattr lsm_get_self_attr \
        lsm_list_modules lsm_set_self_attr lstat lstat64 madvise map_shadow_stack mbind membarrier memfd_create \
        memfd_secret migrate_pages mincore mkdir mkdirat mknod mknodat mlock mlock2 mlockall mmap mmap2 modify_ldt \
        mount mount_setattr move_mount move_pages mprotect mpx mq_getsetattr mq_notify mq_open mq_timedreceive \
        mq_timedreceive_time64 mq_timedsend mq_timedsend_time64 mq_unlink mremap mseal msgctl msgget msgrcv msgsnd \
        msync munlock munlockall munmap name_to_handle_at nanosleep newfstatat nfsservctl nice oldfstat oldlstat \
        oldolduname oldstat olduname open open_by_handle_at open_tree open_tree_attr openat openat2 pause \
        perf_event_open personality pidfd_getfd pidfd_open pidfd_send_signal pipe pipe2 pivot_root pkey_alloc \
        pkey_free pkey_mprotect poll ppoll ppoll_time64 prctl pread64 preadv preadv2 prlimit64 process_madvise \
        process_mrelease process_vm_readv process_vm_writev prof profil pselect6 pselect6_time64 ptrace putpmsg \
        pwrite64 pwritev pwritev2 query_module quotactl quotactl_fd read readahead readdir readlink readlinkat readv \
        reboot recvfrom recvmmsg recvmmsg_time64 recvmsg remap_file_pages removexattr removexattrat rename renameat \
        renameat2 request_key restart_syscall rmdir rseq rseq_slice_yield rt_sigaction rt_sigpending rt_sigprocmask \
        rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 rt_tgsigqueueinfo \
        sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam \
        sched_getscheduler sched_rr_get_interval sched_rr_get_interval_time64 sched_setaffinity sched_setattr \
        sched_setparam sched_setscheduler sched_yield seccomp security select semctl semget semop semtimedop \
        semtimedop_time64 sendfile sendfile64 sendmmsg sendmsg sendto set_mempolicy set_mempolicy_home_node \
        set_robust_list set_thread_area set_tid_address setdomainname setfsgid setfsgid32 setfsuid setfsuid32 setgid \
        setgid32 setgroups setgroups32 sethostname setitimer setns setpgid setpriority setregid setregid32 setresgid \
        setresgid32 setresuid setresuid32 setreuid setreuid32 setrlimit setsid setsockopt settimeofday setuid \
        setuid32 setxattr setxattrat sgetmask shmat shmctl shmdt shmget shutdown sigaction sigaltstack signal \
        signalfd signalfd4 sigpending sigprocmask sigreturn sigsuspend socket socketcall socketpair splice ssetmask \
        stat stat64 statfs statfs64 statmount statx stime stty swapoff swapon symlink symlinkat sync sync_file_range \
        syncfs sysfs sysinfo syslog tee tgkill time timer_create timer_delete timer_getoverrun timer_gettime \
        timer_gettime64 timer_settime timer_settime64 timerfd_create timerfd_gettime timerfd_gettime64 \
        timerfd_settime timerfd_settime64 times tkill truncate truncate64 tuxcall ugetrlimit ulimit umask umount \
        umount2 uname unlink unlinkat unshare uprobe uretprobe uselib userfaultfd ustat utime utimensat \
        utimensat_time64 utimes vfork vhangup vm86 vm86old vmsplice vserver wait4 waitid waitpid write writev";
    pub const X86_64: &[u16] = &[
        65535, 65535, 156, 43, 288, 21, 163, 248, 159, 183, 37, 158, 65535, 49, 321, 65535, 12, 451, 125, 126, 80,
        90, 92, 65535, 161, 305, 65535, 229, 65535, 228, 65535, 230, 65535, 227, 65535, 56, 435, 3, 436, 42, 326, 85,
        174, 176, 32, 33, 292, 213, 291, 233, 214, 281, 441, 232, 215, 284, 290, 59, 322, 60, 231, 269, 439, 221,
        65535, 285, 300, 301, 81, 91, 268, 452, 93, 65535, 260, 72, 65535, 75, 193, 468, 469, 313, 196, 73, 57, 199,
        431, 190, 432, 430, 433, 5, 65535, 65535, 138, 65535, 74, 65535, 77, 65535, 202, 456, 65535, 455, 449, 454,
        261, 177, 239, 274, 211, 309, 79, 78, 217, 108, 65535, 107, 65535, 104, 65535, 115, 65535, 36, 52, 121, 111,
        39, 181, 110, 140, 318, 120, 65535, 118, 65535, 97, 98, 124, 51, 55, 186, 96, 102, 65535, 191, 464, 65535,
        65535, 175, 254, 253, 294, 255, 210, 207, 208, 333, 65535, 206, 209, 426, 427, 425, 16, 173, 172, 252, 251,
        65535, 312, 320, 246, 250, 62, 445, 444, 446, 94, 65535, 192, 86, 265, 50, 458, 470, 194, 465, 195, 65535,
        212, 198, 8, 189, 459, 461, 460, 6, 65535, 28, 453, 237, 324, 319, 447, 256, 27, 83, 258, 133, 259, 149, 325,
        151, 9, 65535, 154, 165, 442, 429, 279, 10, 65535, 245, 244, 240, 243, 65535, 242, 65535, 241, 25, 462, 71,
        68, 70, 69, 26, 150, 152, 11, 303, 35, 262, 180, 65535, 65535, 65535, 65535, 65535, 65535, 2, 304, 428, 467,
        257, 437, 34, 298, 135, 438, 434, 424, 22, 293, 155, 330, 331, 329, 7, 271, 65535, 157, 17, 295, 327, 302,
        440, 448, 310, 311, 65535, 65535, 270, 65535, 101, 182, 18, 296, 328, 178, 179, 443, 0, 187, 65535, 89, 267,
        19, 169, 45, 299, 65535, 47, 216, 197, 466, 82, 264, 316, 249, 219, 84, 334, 471, 13, 127, 14, 129, 15, 130,
        128, 65535, 297, 146, 147, 204, 315, 143, 145, 148, 65535, 203, 314, 142, 144, 24, 317, 185, 23, 66, 64, 65,
        220, 65535, 40, 65535, 307, 46, 44, 238, 450, 273, 205, 218, 171, 123, 65535, 122, 65535, 106, 65535, 116,
        65535, 170, 38, 308, 109, 141, 114, 65535, 119, 65535, 117, 65535, 113, 65535, 160, 112, 54, 164, 105, 65535,
        188, 463, 65535, 30, 31, 67, 29, 48, 65535, 131, 65535, 282, 289, 65535, 65535, 65535, 65535, 41, 65535, 53,
        275, 65535, 4, 65535, 137, 65535, 457, 332, 65535, 65535, 168, 167, 88, 266, 162, 277, 306, 139, 99, 103,
        276, 234, 201, 222, 226, 225, 224, 65535, 223, 65535, 283, 287, 65535, 286, 65535, 100, 200, 76, 65535, 184,
        65535, 65535, 95, 65535, 166, 63, 87, 263, 272, 336, 335, 134, 323, 136, 132, 280, 65535, 235, 58, 153,
        65535, 65535, 278, 236, 61, 247, 65535, 1, 20,
    ];
    pub const I386: &[u16] = &[
        140, 142, 149, 65535, 364, 33, 51, 286, 124, 137, 27, 384, 134, 361, 357, 17, 45, 451, 184, 185, 12, 15, 182,
        212, 61, 343, 405, 266, 406, 265, 403, 267, 407, 264, 404, 120, 435, 6, 436, 362, 377, 8, 127, 129, 41, 63,
        330, 254, 329, 255, 65535, 319, 441, 256, 65535, 323, 328, 11, 358, 1, 252, 307, 439, 250, 272, 324, 338,
        339, 133, 94, 306, 452, 95, 207, 298, 55, 221, 148, 231, 468, 469, 350, 234, 143, 2, 237, 431, 228, 432, 430,
        433, 108, 197, 300, 100, 269, 118, 35, 93, 194, 240, 456, 422, 455, 449, 454, 299, 130, 275, 312, 244, 318,
        183, 141, 220, 50, 202, 49, 201, 47, 200, 80, 205, 105, 368, 132, 65, 20, 188, 64, 96, 355, 171, 211, 165,
        209, 76, 77, 147, 367, 365, 224, 78, 24, 199, 229, 464, 32, 112, 128, 292, 291, 332, 293, 249, 246, 247, 385,
        416, 245, 248, 426, 427, 425, 54, 101, 110, 290, 289, 117, 349, 65535, 283, 288, 37, 445, 444, 446, 16, 198,
        230, 9, 303, 363, 458, 470, 232, 465, 233, 53, 253, 236, 19, 227, 459, 461, 460, 107, 196, 219, 453, 274,
        375, 356, 447, 294, 218, 39, 296, 14, 297, 150, 376, 152, 90, 192, 123, 21, 442, 429, 317, 125, 56, 282, 281,
        277, 280, 419, 279, 418, 278, 163, 462, 402, 399, 401, 400, 144, 151, 153, 91, 341, 162, 65535, 169, 34, 28,
        84, 59, 18, 109, 5, 342, 428, 467, 295, 437, 29, 336, 136, 438, 434, 424, 42, 331, 217, 381, 382, 380, 168,
        309, 414, 172, 180, 333, 378, 340, 440, 448, 347, 348, 44, 98, 308, 413, 26, 189, 181, 334, 379, 167, 131,
        443, 3, 225, 89, 85, 305, 145, 88, 371, 337, 417, 372, 257, 235, 466, 38, 302, 353, 287, 0, 40, 386, 471,
        174, 176, 175, 178, 173, 179, 177, 421, 335, 159, 160, 242, 352, 155, 157, 161, 423, 241, 351, 154, 156, 158,
        354, 65535, 82, 394, 393, 65535, 65535, 420, 187, 239, 345, 370, 369, 276, 450, 311, 243, 258, 121, 139, 216,
        138, 215, 46, 214, 81, 206, 74, 104, 346, 57, 97, 71, 204, 170, 210, 164, 208, 70, 203, 75, 66, 366, 79, 23,
        213, 226, 463, 68, 397, 396, 398, 395, 373, 67, 186, 48, 321, 327, 73, 126, 119, 72, 359, 102, 360, 313, 69,
        106, 195, 99, 268, 457, 383, 25, 31, 115, 87, 83, 304, 36, 314, 344, 135, 116, 103, 315, 270, 13, 259, 263,
        262, 261, 408, 260, 409, 322, 326, 410, 325, 411, 43, 238, 92, 193, 65535, 191, 58, 60, 22, 52, 122, 10, 301,
        310, 65535, 65535, 86, 374, 62, 30, 320, 412, 271, 190, 111, 166, 113, 316, 273, 114, 284, 7, 4, 146,
    ];
}

#[cfg(any(test, target_arch = "aarch64", target_arch = "arm"))]
#[rustfmt::skip]
pub mod arm {
    pub const NAMES: &str = "\
        _llseek _newselect _sysctl accept accept4 access acct add_key adjtimex arm_fadvise64_64 arm_sync_file_range \
        bdflush bind bpf breakpoint brk cacheflush cachestat capget capset chdir chmod chown chown32 chroot \
        clock_adjtime clock_adjtime64 clock_getres clock_getres_time64 clock_gettime clock_gettime64 clock_nanosleep \
        clock_nanosleep_time64 clock_settime clock_settime64 clone clone3 close close_range connect copy_file_range \
        creat delete_module dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait \
        eventfd eventfd2 execve execveat exit exit_group faccessat faccessat2 fadvise64 fallocate fanotify_init \
        fanotify_mark fchdir fchmod fchmodat fchmodat2 fchown fchown32 fchownat fcntl fcntl64 fdatasync fgetxattr \
        file_getattr file_setattr finit_module flistxattr flock fork fremovexattr fsconfig fsetxattr fsmount fsopen \
        fspick fstat fstat64 fstatat64 fstatfs fstatfs64 fsync ftruncate ftruncate64 futex futex_requeue futex_time64 \
        futex_wait futex_waitv futex_wake futimesat get_mempolicy get_robust_list get_tls getcpu getcwd getdents \
        getdents64 getegid getegid32 geteuid geteuid32 getgid getgid32 getgroups getgroups32 getitimer getpeername \
        getpgid getpgrp getpid getppid getpriority getrandom getresgid getresgid32 getresuid getresuid32 getrlimit \
        getrusage getsid getsockname getsockopt gettid gettimeofday getuid getuid32 getxattr getxattrat init_module \
        inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents \
        io_pgetevents_time64 io_setup io_submit io_uring_enter io_uring_register io_uring_setup ioctl ioprio_get \
        ioprio_set kcmp kexec_file_load kexec_load keyctl kill landlock_add_rule landlock_create_ruleset \
        landlock_restrict_self lchown lchown32 lgetxattr link linkat listen listmount listns listxattr listxattrat \
        llistxattr lookup_dcookie lremovexattr lseek lsetxattr lsm_get_self_attr lsm_list_modules lsm_set_self_attr \
        lstat lstat64 madvise map_shadow_stack mbind membarrier memfd_create memfd_secret migrate_pages mincore mkdir \
        mkdirat mknod mknodat mlock mlock2 mlockall mmap mmap2 mount mount_setattr move_mount move_pages mprotect \
        mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedreceive_time64 mq_timedsend mq_timedsend_time64 \
        mq_unlink mremap mseal msgctl msgget msgrcv msgsnd msync munlock munlockall munmap name_to_handle_at \
        nanosleep newfstatat nfsservctl nice open open_by_handle_at open_tree open_tree_attr openat openat2 pause \
        pciconfig_iobase pciconfig_read pciconfig_write perf_event_open personality pidfd_getfd pidfd_open \
        pidfd_send_signal pipe pipe2 pivot_root pkey_alloc pkey_free pkey_mprotect poll ppoll ppoll_time64 prctl \
        pread64 preadv preadv2 prlimit64 process_madvise process_mrelease process_vm_readv process_vm_writev pselect6 \
        pselect6_time64 ptrace pwrite64 pwritev pwritev2 quotactl quotactl_fd read readahead readlink readlinkat \
        readv reboot recv recvfrom recvmmsg recvmmsg_time64 recvmsg remap_file_pages removexattr removexattrat rename \
        renameat renameat2 request_key restart_syscall rmdir rseq rseq_slice_yield rt_sigaction rt_sigpending \
        rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_sigtimedwait_time64 \
        rt_tgsigqueueinfo sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr \
        sched_getparam sched_getscheduler sched_rr_get_interval sched_rr_get_interval_time64 sched_setaffinity \
        sched_setattr sched_setparam sched_setscheduler sched_yield seccomp semctl semget semop semtimedop \
        semtimedop_time64 send sendfile sendfile64 sendmmsg sendmsg sendto set_mempolicy set_mempolicy_home_node \
        set_robust_list set_tid_address set_tls setdomainname setfsgid setfsgid32 setfsuid setfsuid32 setgid setgid32 \
        setgroups setgroups32 sethostname setitimer setns setpgid setpriority setregid setregid32 setresgid \
        setresgid32 setresuid setresuid32 setreuid setreuid32 setrlimit setsid setsockopt settimeofday setuid \
        setuid32 setxattr setxattrat shmat shmctl shmdt shmget shutdown sigaction sigaltstack signalfd signalfd4 \
        sigpending sigprocmask sigreturn sigsuspend socket socketpair splice stat stat64 statfs statfs64 statmount \
        statx swapoff swapon symlink symlinkat sync sync_file_range sync_file_range2 syncfs sysfs sysinfo syslog tee \
        tgkill timer_create timer_delete timer_getoverrun timer_gettime timer_gettime64 timer_settime timer_settime64 \
        timerfd_create timerfd_gettime timerfd_gettime64 timerfd_settime timerfd_settime64 times tkill truncate \
        truncate64 ugetrlimit umask umount2 uname unlink unlinkat unshare uselib userfaultfd usr26 usr32 ustat \
        utimensat utimensat_time64 utimes vfork vhangup vmsplice vserver wait4 waitid write writev";
    pub const ARM64: &[u16] = &[
        65535, 65535, 65535, 202, 242, 65535, 89, 217, 171, 65535, 65535, 65535, 200, 280, 65535, 214, 65535, 451,
        90, 91, 49, 65535, 65535, 65535, 51, 266, 65535, 114, 65535, 113, 65535, 115, 65535, 112, 65535, 220, 435,
        57, 436, 203, 285, 65535, 106, 23, 65535, 24, 65535, 20, 21, 22, 441, 65535, 65535, 19, 221, 281, 93, 94, 48,
        439, 223, 47, 262, 263, 50, 52, 53, 452, 55, 65535, 54, 25, 65535, 83, 10, 468, 469, 273, 13, 32, 65535, 16,
        431, 7, 432, 430, 433, 80, 65535, 65535, 44, 65535, 82, 46, 65535, 98, 456, 65535, 455, 449, 454, 65535, 236,
        100, 65535, 168, 17, 65535, 61, 177, 65535, 175, 65535, 176, 65535, 158, 65535, 102, 205, 155, 65535, 172,
        173, 141, 278, 150, 65535, 148, 65535, 163, 165, 156, 204, 209, 178, 169, 174, 65535, 8, 464, 105, 27, 65535,
        26, 28, 3, 1, 4, 292, 65535, 0, 2, 426, 427, 425, 29, 31, 30, 272, 294, 104, 219, 129, 445, 444, 446, 65535,
        65535, 9, 65535, 37, 201, 458, 470, 11, 465, 12, 18, 15, 62, 6, 459, 461, 460, 65535, 65535, 233, 453, 235,
        283, 279, 447, 238, 232, 65535, 34, 65535, 33, 228, 284, 230, 222, 65535, 40, 442, 429, 239, 226, 185, 184,
        180, 183, 65535, 182, 65535, 181, 216, 462, 187, 186, 188, 189, 227, 229, 231, 215, 264, 101, 79, 42, 65535,
        65535, 265, 428, 467, 56, 437, 65535, 65535, 65535, 65535, 241, 92, 438, 434, 424, 65535, 59, 41, 289, 290,
        288, 65535, 73, 65535, 167, 67, 69, 286, 261, 440, 448, 270, 271, 72, 65535, 117, 68, 70, 287, 60, 443, 63,
        213, 65535, 78, 65, 142, 65535, 207, 243, 65535, 212, 234, 14, 466, 65535, 38, 276, 218, 128, 65535, 293,
        471, 134, 136, 135, 138, 139, 133, 137, 65535, 240, 125, 126, 123, 275, 121, 120, 127, 65535, 122, 274, 118,
        119, 124, 277, 191, 190, 193, 192, 65535, 65535, 71, 65535, 269, 211, 206, 237, 450, 99, 96, 65535, 162, 152,
        65535, 151, 65535, 144, 65535, 159, 65535, 161, 103, 268, 154, 140, 143, 65535, 149, 65535, 147, 65535, 145,
        65535, 164, 157, 208, 170, 146, 65535, 5, 463, 196, 195, 197, 194, 210, 65535, 132, 65535, 74, 65535, 65535,
        65535, 65535, 198, 199, 76, 65535, 65535, 43, 65535, 457, 291, 225, 224, 65535, 36, 81, 84, 65535, 267,
        65535, 179, 116, 77, 131, 107, 111, 109, 108, 65535, 110, 65535, 85, 87, 65535, 86, 65535, 153, 130, 45,
        65535, 65535, 166, 39, 160, 65535, 35, 97, 65535, 282, 65535, 65535, 65535, 88, 65535, 65535, 65535, 58, 75,
        65535, 260, 95, 64, 66,
    ];
    pub const ARM: &[u16] = &[
        140, 142, 149, 285, 366, 33, 51, 309, 124, 270, 341, 134, 282, 386, 61441, 45, 61442, 451, 184, 185, 12, 15,
        182, 212, 61, 372, 405, 264, 406, 263, 403, 265, 407, 262, 404, 120, 435, 6, 436, 283, 391, 8, 129, 41, 63,
        358, 250, 357, 251, 346, 441, 252, 351, 356, 11, 387, 1, 248, 334, 439, 65535, 352, 367, 368, 133, 94, 333,
        452, 95, 207, 325, 55, 221, 148, 231, 468, 469, 379, 234, 143, 2, 237, 431, 228, 432, 430, 433, 108, 197,
        327, 100, 267, 118, 93, 194, 240, 456, 422, 455, 449, 454, 326, 320, 339, 61446, 345, 183, 141, 217, 50, 202,
        49, 201, 47, 200, 80, 205, 105, 287, 132, 65, 20, 64, 96, 384, 171, 211, 165, 209, 65535, 77, 147, 286, 295,
        224, 78, 24, 199, 229, 464, 128, 317, 316, 360, 318, 247, 244, 245, 399, 416, 243, 246, 426, 427, 425, 54,
        315, 314, 378, 401, 347, 311, 37, 445, 444, 446, 16, 198, 230, 9, 330, 284, 458, 470, 232, 465, 233, 249,
        236, 19, 227, 459, 461, 460, 107, 196, 220, 453, 319, 389, 385, 65535, 400, 219, 39, 323, 14, 324, 150, 390,
        152, 65535, 192, 21, 442, 429, 344, 125, 279, 278, 274, 277, 419, 276, 418, 275, 163, 462, 304, 303, 302,
        301, 144, 151, 153, 91, 370, 162, 65535, 169, 34, 5, 371, 428, 467, 322, 437, 29, 271, 272, 273, 364, 136,
        438, 434, 424, 42, 359, 218, 395, 396, 394, 168, 336, 414, 172, 180, 361, 392, 369, 440, 448, 376, 377, 335,
        413, 26, 181, 362, 393, 131, 443, 3, 225, 85, 332, 145, 88, 291, 292, 365, 417, 297, 253, 235, 466, 38, 329,
        382, 310, 0, 40, 398, 471, 174, 176, 175, 178, 173, 179, 177, 421, 363, 159, 160, 242, 381, 155, 157, 161,
        423, 241, 380, 154, 156, 158, 383, 300, 299, 298, 312, 420, 289, 187, 239, 374, 296, 290, 321, 450, 338, 256,
        61445, 121, 139, 216, 138, 215, 46, 214, 81, 206, 74, 104, 375, 57, 97, 71, 204, 170, 210, 164, 208, 70, 203,
        75, 66, 294, 79, 23, 213, 226, 463, 305, 308, 306, 307, 293, 67, 186, 349, 355, 73, 126, 119, 72, 281, 288,
        340, 106, 195, 99, 266, 457, 397, 115, 87, 83, 331, 36, 65535, 341, 373, 135, 116, 103, 342, 268, 257, 261,
        260, 259, 408, 258, 409, 350, 354, 410, 353, 411, 43, 238, 92, 193, 191, 60, 52, 122, 10, 328, 337, 86, 388,
        61443, 61444, 62, 348, 412, 269, 190, 111, 343, 313, 114, 280, 4, 146,
    ];
}
