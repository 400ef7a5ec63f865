//! Cuts, stalls, rate limits, sharing and cancelling.

use std::time::Duration;

use smol::future::{block_on, or, poll_once};

use super::*;
use crate::image::{Credentials, Reference};
use crate::net::http::testing::response;
use crate::sys::clock::Timestamp;

fn large_image() -> Blobs {
    Blobs::image(&[noise(200_000)])
}

#[test]
fn after_cuts_at_random_points_only_missing_bytes_are_sent() {
    let (blobs, mut random) = (large_image(), fastrand::Rng::with_seed(1));
    let cuts: Vec<usize> = (0..12).map(|_| random.usize(1..15_000)).collect();
    let want: Vec<usize> = (0..=cuts.len()).map(|done| cuts[..done].iter().sum()).collect();
    let server = layer_faults(&blobs, move |number, reply| match cuts.get(number) {
        Some(keep) => Reply::Cut(truncated(reply, *keep)),
        None => reply,
    });
    let bench = Bench::new();
    bench.pull(&app(&server)).unwrap();
    assert_eq!(layer_starts(&server, &blobs), want);
    assert!(bench.waits.lock().unwrap().is_empty() && bench.stored("work").is_empty());
}

#[test]
fn a_registry_that_cannot_resume_makes_the_download_start_over() {
    let blobs = large_image();
    let layer = &blobs.by_digest[&blobs.layer_digest(0)];
    for (answer, want) in [
        (response(200, &[], layer), &[0, 1000][..]),
        (response(416, &[], b""), &[0, 1000, 0]),
        (response(206, &[("Content-Range", "bytes 999-1000/2000")], b"xx"), &[0, 1000, 0]),
    ] {
        let server = layer_faults(&blobs, move |number, reply| match number {
            0 => Reply::Cut(truncated(reply, 1000)),
            1 => Reply::Whole(answer.clone()),
            _ => reply,
        });
        Bench::new().pull(&app(&server)).unwrap();
        assert_eq!(layer_starts(&server, &blobs), want);
    }
}

#[test]
fn a_download_resumes_in_a_new_process_unless_it_was_damaged() {
    for (damaged, want) in [(false, &[5000][..]), (true, &[5000, 0])] {
        let blobs = large_image();
        let server = layer_faults(&blobs, |number, reply| match number {
            0 => Reply::Cut(truncated(reply, 5000)),
            1..=5 => Reply::Cut(truncated(reply, 0)),
            _ => reply,
        });
        let bench = Bench::new();
        assert!(bench.pull(&app(&server)).unwrap_err().is_unreachable());
        // Another image's arrival sweeps the store, and must spare the download.
        bench.pull(&app(&registry(&small_image(), |_, reply| reply))).unwrap();
        let mut spools = bench.stored("work").into_iter().map(|dir| dir.join(&blobs.layer_digest(0)[7..]));
        let spool = spools.find(|spool| spool.exists()).unwrap();
        if damaged {
            std::fs::write(spool, [0; 5000]).unwrap();
        }
        bench.restarted("", |_, _| {}).pull(&app(&server)).unwrap();
        assert_eq!(&layer_starts(&server, &blobs)[6..], want);
    }
}

#[test]
fn damage_to_an_interrupted_pull_costs_only_its_download() {
    for harms_folders in [false, true] {
        let server = layer_faults(&large_image(), |number, reply| match number {
            0..=5 => Reply::Cut(truncated(reply, usize::from(number == 0))),
            _ => reply,
        });
        let bench = Bench::new();
        bench.pull(&app(&server)).unwrap_err();
        for dir in bench.stored("work") {
            let file = dir.join(crate::sys::files::list(&dir).unwrap().remove(0));
            if harms_folders {
                std::fs::remove_dir_all(&dir).and_then(|()| std::fs::write(&dir, "x")).unwrap();
            } else {
                std::fs::remove_file(&file).and_then(|()| std::fs::create_dir(&file)).unwrap();
            }
        }
        bench.pull(&app(&server)).unwrap();
        assert!(bench.stored("work").is_empty());
    }
}

#[test]
fn an_interrupted_pull_is_cleared_by_removal_or_after_a_week() {
    let server = layer_faults(&large_image(), |number, reply| Reply::Cut(truncated(reply, usize::from(number == 0))));
    let bench = Bench::new();
    bench.pull(&app(&server)).unwrap_err();
    assert!(bench.remove(&app(&server)) && bench.stored("work").is_empty());
    bench.pull(&app(&server)).unwrap_err();
    for dir in bench.stored("work") {
        let long_ago = std::time::UNIX_EPOCH + Timestamp::now().since(Timestamp::from_seconds(8 * 24 * 3600));
        std::fs::File::open(dir).unwrap().set_modified(long_ago).unwrap();
    }
    bench.pull(&app(&registry(&small_image(), |_, reply| reply))).unwrap();
    assert!(bench.stored("work").is_empty());
}

#[test]
fn a_stalled_server_frees_the_worker() {
    let server = Server::start(None, |_| Reply::Stall(Vec::new()));
    let bench = Bench::new().restarted("", |_, limits| limits.read_timeout = Duration::from_millis(50));
    let failure = bench.pull(&app(&server));
    assert!(failure.as_ref().is_err_and(|error| error.is_unreachable()));
    assert_says(failure, "timed out");
}

#[test]
fn a_pull_is_shared_and_ends_with_its_last_caller() {
    let blobs = large_image();
    let server =
        layer_faults(&blobs, |number, reply| if number == 0 { Reply::Stall(truncated(reply, 0)) } else { reply });
    let bench = Bench::new().restarted("", |_, limits| limits.read_timeout = Duration::from_secs(3600));
    let (name, credentials) = (Reference::parse(&app(&server)).unwrap(), Credentials::default());
    let [mut first, mut second] =
        [(); 2].map(|()| Box::pin(bench.images.pull_unless_silent(&name, &credentials, &|| false)));
    assert!(block_on(poll_once(&mut first)).is_none() && block_on(poll_once(&mut second)).is_none());
    assert_eq!(server.stalls.recv_blocking(), Ok(false));
    drop(first);
    let later = async { smol::Timer::after(Duration::from_millis(200)).await };
    assert!(block_on(or(async { Some((&mut second).await) }, async { (later.await, None).1 })).is_none());
    assert!(server.stalls.is_empty());
    assert_eq!(server.requests().len(), 3);
    drop(second);
    assert_eq!(server.stalls.recv_blocking(), Ok(true));
    bench.pull(&app(&server)).unwrap();
}

#[test]
fn images_that_share_a_layer_download_it_once() {
    let blobs = large_image();
    let (server, bench) = (registry(&blobs, |_, reply| reply), Bench::new());
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"].map(|name| format!("{}/{name}:1", server.address())) {
            let bench = &bench;
            scope.spawn(move || bench.pull(&name).unwrap());
        }
    });
    assert_eq!(layer_starts(&server, &blobs), [0]);
}

#[test]
fn a_busy_registry_is_not_asked_again_early() {
    let server = layer_faults(&small_image(), |number, reply| match number {
        0 => Reply::with(429, &[("Retry-After", "7")], b""),
        1 => Reply::with(
            429,
            &[("Retry-After", "Thu, 01 Jan 2099 00:00:20 GMT"), ("Date", "Thu, 01 Jan 2099 00:00:00 GMT")],
            b"",
        ),
        2 => Reply::with(503, &[], b""),
        _ => reply,
    });
    let bench = Bench::new();
    bench.pull(&app(&server)).unwrap();
    let waits: Vec<u64> = bench.waits.lock().unwrap().iter().map(Duration::as_secs).collect();
    assert_eq!(waits, [7, 20, 2]);
}

#[test]
fn a_lasting_rate_limit_is_named_and_remembered() {
    for (headers, requests) in [(&[("Retry-After", "600")][..], 1), (&[], 10)] {
        let (server, bench) = (Server::start(None, move |_| Reply::with(429, headers, b"")), Bench::new());
        for _ in 0..2 {
            assert_says(bench.pull(&app(&server)), "rate limit");
        }
        assert_eq!(server.requests().len(), requests);
    }
}

#[test]
fn only_a_registry_that_gives_no_verdict_is_unreachable() {
    for (status, want) in [(401, false), (403, false), (404, false), (429, true), (500, true), (503, true)] {
        let server = Server::start(None, move |_| Reply::with(status, &[], b""));
        assert_eq!(Bench::new().pull(&app(&server)).unwrap_err().is_unreachable(), want, "{status}");
    }
    // This test's network namespace has nothing on that port.
    assert!(Bench::new().pull("127.0.0.1:1/app:1").unwrap_err().is_unreachable());
}
