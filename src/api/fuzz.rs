//! Fuzz targets for an API server's answers, certificates and kubeconfigs.

use std::io::BufReader;
use std::path::Path;

use super::kubeconfig::Kubeconfig;
use super::remote::decode;
use super::{PODS, x509};
use crate::sys::fuzz::{Peer, Target, pieces, seeds};

pub const ANSWERS: Target = Target {
    name: "API answers",
    run: answers,
    seeds: || {
        seeds(&[
            r#"{"kind":"PodList","metadata":{"resourceVersion":"1"},"items":[{"metadata":{"name":"a\"]"}}, {"a":[{}]}]}"#,
            "{\"type\":\"ADDED\",\"object\":{\"metadata\":{\"resourceVersion\":\"1\"}}}\n\n\
             {\"type\":\"ERROR\",\"object\":{\"code\":410,\"details\":{\"retryAfterSeconds\":1}}}",
            "k8s\0\n\0\x12\x09\n\x07\n\x01a\x32\x0242",
        ])
    },
};

pub const CERTIFICATE: Target = Target {
    name: "certificates",
    run: |input| drop(x509::summary(input)),
    seeds: || {
        seeds(&[b"\x30\x81\x4c\x30\x4a\xa0\x00\x02\x01\x01\x30\x00\x30\x00\x30\x20\x17\x0d250101000000Z\x18\x0f20500101000000Z\
            \x30\x1d\x31\x0a\x30\x08\x06\x03\x55\x04\x03\x0c\x01n\x31\x0f\x30\x0d\x06\x03\x55\x04\x0a\x13\x06system"])
    },
};

pub const KUBECONFIG: Target = Target {
    name: "kubeconfigs",
    run: |input| drop(Kubeconfig::parse(input, Path::new("/nonexistent"))),
    seeds: || {
        seeds(&["current-context: a\ncontexts: [{name: a, context: {cluster: c, user: u}}]\n\
            clusters: [{name: c, cluster: {server: 'https://a:1/b', proxy-url: 'http://u:%41@p:2', certificate-authority-data: aGk=}}]\n\
            users: [{name: u, user: {token: t, client-key: k, client-certificate: c}}]"])
    },
};

fn answers(input: &[u8]) {
    let page = |pieces: &[&[u8]]| {
        let page = decode::page(&mut BufReader::new(Peer::new(pieces)), &PODS, usize::MAX).ok()?;
        Some((page.items, page.version, page.next))
    };
    assert_eq!(page(&pieces(input)), page(&[input]), "a list does not depend on how the bytes arrive");
    let _ = decode::object(&mut &*input, &PODS);
    let _ = crate::model::protobuf::resource_version(input);
    let mut watch = input;
    while let Ok(Some(_)) = decode::change(&mut watch, &PODS) {}
}
