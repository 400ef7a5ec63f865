//! The fuzz targets. `fuzz/run` drives them with libFuzzer, and the test below keeps them working.
//!
//! Each lives in a `fuzz` module beside its parser. It takes any bytes, and panics if a property does not hold.

pub use crate::sys::fuzz::Target;
use crate::{api, config, control, image, mesos, model, net, node, runtime, server, store};

pub static TARGETS: [Target; 14] = [
    config::fuzz::MANIFEST,
    store::fuzz::OBJECT,
    model::fuzz::QUANTITY,
    store::fuzz::SELECTOR,
    store::fuzz::PATCH,
    store::fuzz::PROTOBUF,
    image::fuzz::REFERENCE,
    image::fuzz::LAYER,
    Target { name: "http", run: |input| by_first_byte(&HTTP, input), seeds: || numbered_seeds(&HTTP) },
    server::streams::fuzz::SPDY,
    server::streams::fuzz::WEBSOCKET,
    net::dns::fuzz::DNS,
    mesos::fuzz::RECORDIO,
    Target { name: "others", run: |input| by_first_byte(&OTHERS, input), seeds: || numbered_seeds(&OTHERS) },
];

static HTTP: [Target; 2] = [server::http::fuzz::REQUESTS, node::probe::fuzz::HTTP_ANSWER];

static OTHERS: [Target; 14] = [
    api::fuzz::ANSWERS,
    api::fuzz::CERTIFICATE,
    api::fuzz::KUBECONFIG,
    control::fuzz::SCHEDULE,
    control::fuzz::TIME_ZONE,
    image::fuzz::DOCUMENTS,
    image::fuzz::REGISTRY_TEXT,
    model::fuzz::TIMES,
    node::probe::fuzz::GRPC_ANSWER,
    node::fuzz::SETTINGS,
    node::fuzz::REFERENCES,
    runtime::fuzz::LOG,
    runtime::fuzz::SECCOMP,
    runtime::fuzz::USERS,
];

fn by_first_byte(parts: &[Target], input: &[u8]) {
    if let Some((first, rest)) = input.split_first() {
        (parts[usize::from(*first) % parts.len()].run)(rest);
    }
}

fn numbered_seeds(parts: &[Target]) -> Vec<Vec<u8>> {
    let of_part =
        |(part, number): (&Target, u8)| (part.seeds)().into_iter().map(move |seed| [vec![number], seed].concat());
    parts.iter().zip(0..).flat_map(of_part).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mutated(seed: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut input = seed.to_vec();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..=input.len());
            let end = input.len().min(start + random.usize(..4));
            let from = random.usize(..=seed.len());
            let new = match random.u8(..3) {
                0 => random.u32(..).to_le_bytes()[..end - start].to_vec(),
                1 => seed[from..seed.len().min(from + random.usize(..16))].to_vec(),
                _ => Vec::new(),
            };
            input.splice(start..end, new);
        }
        input
    }

    #[test]
    fn every_target_holds_on_its_seeds_and_on_mutations_of_them() {
        for target in &TARGETS {
            let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
            assert!(!seeds.is_empty(), "{} has no seeds", target.name);
            let mutations: Vec<_> = seeds.iter().cycle().take(200).map(|seed| mutated(seed, &mut random)).collect();
            for input in [Vec::new()].iter().chain(&seeds).chain(&mutations) {
                let held = std::panic::catch_unwind(|| (target.run)(input));
                assert!(held.is_ok(), "{} fails on b\"{}\"", target.name, input.escape_ascii());
            }
        }
    }
}
