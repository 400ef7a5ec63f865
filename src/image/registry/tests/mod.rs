//! Pulls from loopback registries that misbehave on purpose.

mod access;
mod content;
mod transfer;

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::image::testing::*;
use crate::net::http::testing::{Reply, Request, Server};

/// Serves `blobs` as every repository's tag `1`. `twist` gets the faultless reply, and may change it.
fn registry(blobs: &Blobs, twist: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Server {
    let blobs = blobs.clone();
    Server::start(None, move |request| twist(request, blobs.serve(request)))
}

/// Like `registry`, twisting only the requests for the first layer, which are numbered from 0.
fn layer_faults(blobs: &Blobs, twist: impl Fn(usize, Reply) -> Reply + Send + Sync + 'static) -> Server {
    let (layer, count) = (blobs.layer_digest(0), AtomicUsize::new(0));
    registry(blobs, move |request, reply| {
        if request.target.ends_with(&layer) { twist(count.fetch_add(1, Ordering::SeqCst), reply) } else { reply }
    })
}

/// Where each request for the first layer began.
fn layer_starts(server: &Server, blobs: &Blobs) -> Vec<usize> {
    let requests = server.requests().into_iter().filter(|request| request.target.ends_with(&blobs.layer_digest(0)));
    requests.map(|request| range_start(&request).unwrap_or(0)).collect()
}

fn small_image() -> Blobs {
    Blobs::image(&[Tar::of("a=1")])
}

fn app(server: &Server) -> String {
    format!("{}/team/app:1", server.address())
}
