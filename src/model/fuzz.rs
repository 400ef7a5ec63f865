//! Fuzz targets for quantities and times, and sample objects for the other targets.

use super::Quantity;
use crate::sys::clock::Timestamp;
use crate::sys::fuzz::{Target, lines, seeds};

pub const QUANTITY: Target = Target {
    name: "quantity",
    run: quantity,
    seeds: || seeds(&["100m\n1.5Gi", "-12e-3\n+.5E", "9223372036854775807Ki\n1n", "0\n1e28"]),
};

pub const TIMES: Target = Target {
    name: "times",
    run: time,
    seeds: || seeds(&["2024-02-29T23:59:59Z", "0001-01-01T00:00:00.123456789+05:30"]),
};

/// Valid objects in YAML, which between them use nearly every field.
pub fn samples() -> Vec<&'static str> {
    let files =
        [include_str!("../../tests/fixtures/every-field.yaml"), include_str!("../../tests/fixtures/every-kind.yaml")];
    files.iter().flat_map(|file| file.split("\n---\n")).collect()
}

fn quantity(input: &[u8]) {
    let [Some(one), Some(other)] = lines(input).map(|text| Quantity::parse(&text)) else { return };
    let again = Quantity::parse(&one.to_string()).expect("what is printed can be read");
    assert_eq!(again, one, "printing keeps the amount");
    assert!(one > other || (one.value() <= other.value() && one.milli() <= other.milli()), "rounding keeps the order");
    assert_eq!(one.is_zero(), one.value() == 0, "rounding is away from zero");
    assert_eq!(one.rounded_to_milli().milli(), one.milli());
    assert_eq!(one + other, other + one);
    assert!(Quantity::parse(&(one + other).to_string()).is_some(), "a sum can be read again");
}

fn time(input: &[u8]) {
    let [text] = lines(input);
    let Some(time) = Timestamp::parse(&text) else { return };
    assert_eq!(Timestamp::parse(&format!("{time:#}")), Some(time), "what is printed can be read");
}
