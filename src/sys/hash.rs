//! Hashes and random numbers, for names and jitter.

use std::hash::{BuildHasher, RandomState};

pub fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// Not for secrets: unlike `getrandom`, it never waits for entropy on a board that has just booted.
pub fn random_u64() -> u64 {
    RandomState::new().hash_one(0u8)
}
