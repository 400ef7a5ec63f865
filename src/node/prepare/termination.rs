//! A container's last words, for its status.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use crate::model::{Container, Pod, TerminationMessagePolicy};

/// In a container's directory. It is mounted as a file, so the container cannot put a link in its place.
pub const FILE: &str = "termination-log";

const MAX_FILE_BYTES: u64 = 4096;
const MAX_POD_BYTES: usize = 12 << 10;
const MAX_LOG_BYTES: usize = 2048;
const MAX_LOG_LINES: usize = 80;
/// Enough for those lines or bytes with their time stamps, after a cut line of the greatest length.
const LOG_WINDOW: u64 = 32 << 10;

/// Blocks. `failed` means that the exit code was not zero.
pub fn termination_message(pod: &Pod, container: &Container, dir: &Path, failed: bool, log: &Path) -> String {
    let mut bytes = tail(&dir.join(FILE), MAX_FILE_BYTES).unwrap_or_default().0;
    if bytes.is_empty()
        && failed
        && container.termination_message_policy == TerminationMessagePolicy::FallbackToLogsOnError
    {
        let (window, cut) = tail(log, LOG_WINDOW).unwrap_or_default();
        bytes = last_output(&window, cut);
    }
    bytes.truncate(MAX_POD_BYTES / pod.all_containers().count().max(1));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The end of a file, and whether anything came before it.
fn tail(path: &Path, limit: u64) -> std::io::Result<(Vec<u8>, bool)> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let start = file.metadata()?.len().saturating_sub(limit);
    file.seek(SeekFrom::Start(start))?;
    file.take(limit).read_to_end(&mut bytes)?;
    Ok((bytes, start > 0))
}

/// Each line of the log is `TIME STREAM TAG TEXT`, where the tag `P` marks part of a line.
fn last_output(window: &[u8], cut: bool) -> Vec<u8> {
    let lines: Vec<&[u8]> = window.split_inclusive(|byte| *byte == b'\n').skip(usize::from(cut)).collect();
    let mut output = Vec::new();
    for line in lines.iter().skip(lines.len().saturating_sub(MAX_LOG_LINES)) {
        let mut fields = line.splitn(4, |byte| *byte == b' ').skip(2);
        if let (Some(tag), Some(text)) = (fields.next(), fields.next()) {
            output.extend_from_slice(text.strip_suffix(b"\n").filter(|_| tag == b"P").unwrap_or(text));
        }
    }
    output.split_off(output.len().saturating_sub(MAX_LOG_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::prepare::fixtures::pod;
    use serde_json::json;

    #[test]
    fn the_file_comes_first_and_everything_is_capped() {
        let line = |tag: &str, text: &str| format!("2026-01-01T00:00:00.000000000Z stdout {tag} {text}\n");
        let (short, fallback) = (line("P", "a ") + &line("F", "b") + &line("F", ""), "FallbackToLogsOnError");
        let long = "a".repeat(9000) + &"z".repeat(4096);
        for (why, policy, failed, containers, file, log, want) in [
            ("the file wins", fallback, true, 1, "bye", short.clone(), "bye".to_owned()),
            ("the log stands in", fallback, true, 1, "", short.clone(), "a b\n\n".into()),
            ("only on failure", fallback, false, 1, "", short.clone(), String::new()),
            ("only if asked", "File", true, 1, "", short.clone(), String::new()),
            ("80 lines", fallback, true, 1, "", line("F", "x").repeat(5000), "x\n".repeat(80)),
            ("2 KiB of log", fallback, true, 1, "", line("F", &long).repeat(5), "z".repeat(2047) + "\n"),
            ("the last 4 KiB", "File", false, 1, &long, short.clone(), "z".repeat(4096)),
            ("12 KiB a pod", "File", false, 12, &long, short.clone(), "z".repeat(1024)),
        ] {
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join(FILE), file).unwrap();
            std::fs::write(dir.path().join("log"), log).unwrap();
            let pod = pod(json!({"containers": vec![json!({"terminationMessagePolicy": policy}); containers]}));
            let got = termination_message(&pod, &pod.spec.containers[0], dir.path(), failed, &dir.path().join("log"));
            assert_eq!(got, want, "{why}");
        }
    }
}
