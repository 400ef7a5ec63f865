//! Signal names, as images and pods write them.

const NAMES: [(&str, i32); 34] = [
    ("ABRT", libc::SIGABRT),
    ("ALRM", libc::SIGALRM),
    ("BUS", libc::SIGBUS),
    ("CHLD", libc::SIGCHLD),
    ("CLD", libc::SIGCHLD),
    ("CONT", libc::SIGCONT),
    ("FPE", libc::SIGFPE),
    ("HUP", libc::SIGHUP),
    ("ILL", libc::SIGILL),
    ("INT", libc::SIGINT),
    ("IO", libc::SIGIO),
    ("IOT", libc::SIGABRT),
    ("KILL", libc::SIGKILL),
    ("PIPE", libc::SIGPIPE),
    ("POLL", libc::SIGIO),
    ("PROF", libc::SIGPROF),
    ("PWR", libc::SIGPWR),
    ("QUIT", libc::SIGQUIT),
    ("SEGV", libc::SIGSEGV),
    ("STKFLT", libc::SIGSTKFLT),
    ("STOP", libc::SIGSTOP),
    ("SYS", libc::SIGSYS),
    ("TERM", libc::SIGTERM),
    ("TRAP", libc::SIGTRAP),
    ("TSTP", libc::SIGTSTP),
    ("TTIN", libc::SIGTTIN),
    ("TTOU", libc::SIGTTOU),
    ("URG", libc::SIGURG),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("VTALRM", libc::SIGVTALRM),
    ("WINCH", libc::SIGWINCH),
    ("XCPU", libc::SIGXCPU),
    ("XFSZ", libc::SIGXFSZ),
];

/// The range that glibc leaves to programs, which is what the names mean whichever libc coracle is built with.
const REAL_TIME_MIN: i32 = 34;
const REAL_TIME_MAX: i32 = 64;

/// Reads `SIGTERM`, `term`, `15` or `SIGRTMIN+3`.
pub fn signal_number(name: &str) -> Option<i32> {
    let upper = name.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |base: i32, offset: &str| {
        let offset =
            if offset.starts_with(['+', '-']) { offset.parse().ok()? } else { offset.is_empty().then_some(0)? };
        base.checked_add(offset).filter(|number| (REAL_TIME_MIN..=REAL_TIME_MAX).contains(number))
    };
    if let Some(offset) = name.strip_prefix("RTMIN") {
        real_time(REAL_TIME_MIN, offset)
    } else if let Some(offset) = name.strip_prefix("RTMAX") {
        real_time(REAL_TIME_MAX, offset)
    } else if let Ok(number) = upper.parse() {
        (1..=REAL_TIME_MAX).contains(&number).then_some(number)
    } else {
        NAMES.iter().find(|(known, _)| *known == name).map(|(_, number)| *number)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_every_spelling() {
        for (name, want) in [
            ("SIGTERM", Some(15)),
            ("quit", Some(3)),
            ("9", Some(9)),
            ("SIGRTMIN", Some(34)),
            ("SIGRTMIN+3", Some(37)),
            ("RTMAX-1", Some(63)),
            ("SIGRTMAX+1", None),
            ("RTMIN3", None),
            ("0", None),
            ("65", None),
            ("", None),
            ("SIGNONE", None),
        ] {
            assert_eq!(super::signal_number(name), want, "{name}");
        }
    }
}
