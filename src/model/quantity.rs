//! Amounts such as `100m` and `1.5Gi`, and fields that take a number or a name.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::view::set;
use super::{FromJson, ToJson};
use crate::sys::Result;

pub type ResourceList = BTreeMap<String, Quantity>;

const NANO: i128 = 1_000_000_000;
/// From 10^-9, a thousandfold apart.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Exact to 10^-9, and capped near 10^29. It compares by amount and prints in Kubernetes' canonical form.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

impl Quantity {
    pub fn from_milli(milli: i64) -> Self {
        Self { nanos: i128::from(milli) * 1_000_000, notation: Notation::Decimal }
    }

    /// Prints with `Ki`, `Mi` and so on where it can.
    pub fn from_bytes(bytes: i64) -> Self {
        Self { nanos: i128::from(bytes) * NANO, notation: Notation::Binary }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (whole, rest) = split_digits(unsigned);
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (notation, twos, tens) = read_suffix(suffix).filter(|_| !text.is_empty())?;

        // Decimal digits, least significant first, so that any number of them multiplies exactly.
        let mut digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect();
        digits.resize(digits.len() + 19, 0);
        let mut carry = 0u64;
        for digit in &mut digits {
            carry += u64::from(*digit) << twos;
            *digit = u8::try_from(carry % 10).ok()?;
            carry /= 10;
        }
        let shift = i64::from(tens) + 9 - i64::try_from(fraction.len()).ok()?;
        let (dropped, kept) = digits.split_at(usize::try_from(-shift).unwrap_or(0).min(digits.len()));
        let mut nanos = 0i128;
        for &digit in kept.iter().rev().chain((0..shift.min(40)).map(|_| &0)) {
            nanos = nanos.saturating_mul(10).saturating_add(digit.into());
        }
        nanos = nanos.saturating_add(dropped.iter().any(|&digit| digit != 0).into());
        if notation == Notation::Binary {
            nanos = nanos.min(i128::from(i64::MAX) * NANO);
        }
        Some(Self { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
    }

    /// From a JSON string or number.
    pub fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Self::parse(text.trim()),
            Value::Number(_) => Self::parse(&value.to_string()),
            _ => None,
        }
    }

    /// Rounded away from zero, and capped to fit.
    pub fn value(self) -> i64 {
        self.scaled(NANO)
    }

    /// Thousandths, rounded away from zero, and capped to fit.
    pub fn milli(self) -> i64 {
        self.scaled(1_000_000)
    }

    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    fn units(self, unit: i128) -> i128 {
        self.nanos / unit + (self.nanos % unit).signum()
    }

    fn scaled(self, unit: i128) -> i64 {
        i64::try_from(self.units(unit)).unwrap_or(if self.nanos < 0 { i64::MIN } else { i64::MAX })
    }

    pub(super) fn rounded_to_milli(self) -> Self {
        Self { nanos: self.units(1_000_000).saturating_mul(1_000_000), ..self }
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The notation, and the powers of two and of ten that the suffix multiplies by.
fn read_suffix(suffix: &str) -> Option<(Notation, u32, i32)> {
    if let Some((_, step)) = DECIMAL.iter().zip(-3..).find(|(name, _)| **name == suffix) {
        return Some((Notation::Decimal, 0, step * 3));
    }
    if let Some((_, step)) = BINARY.iter().zip(0..).find(|(name, _)| **name == suffix) {
        return Some((Notation::Binary, step * 10, 0));
    }
    Some((Notation::Exponent, 0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?))
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return out.write_str("0");
        }
        let binary = self.notation == Notation::Binary && self.nanos % NANO == 0 && (self.nanos / NANO).abs() >= 1024;
        let (mut amount, base, suffixes) =
            if binary { (self.nanos / NANO, 1024, &BINARY[..]) } else { (self.nanos, 1000, &DECIMAL[..]) };
        let (mut suffix, mut exponent) = (suffixes[0], -9);
        for larger in &suffixes[1..] {
            if amount % base != 0 {
                break;
            }
            (amount, suffix, exponent) = (amount / base, larger, exponent + 3);
        }
        if self.notation == Notation::Exponent && exponent != 0 {
            write!(out, "{amount}e{exponent}")
        } else {
            write!(out, "{amount}{suffix}")
        }
    }
}

impl std::ops::Add for Quantity {
    type Output = Self;

    /// Saturates. The sum keeps the notation of the first term that is not zero.
    fn add(self, other: Self) -> Self {
        let notation = if self.is_zero() { other.notation } else { self.notation };
        Self { nanos: self.nanos.saturating_add(other.nanos), notation }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl FromJson for Quantity {
    fn fill(&mut self, value: &Value) -> Result<()> {
        set(self, Self::from_value(value), value)
    }
}

impl ToJson for Quantity {
    fn to_value(&self) -> Value {
        self.to_string().into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IntOrString {
    Int(i32),
    String(String),
}

impl Default for IntOrString {
    fn default() -> Self {
        Self::Int(0)
    }
}

impl FromJson for IntOrString {
    fn fill(&mut self, value: &Value) -> Result<()> {
        *self = if let Value::String(name) = value { Self::String(name.clone()) } else { Self::Int(i32::read(value)?) };
        Ok(())
    }
}

impl ToJson for IntOrString {
    fn to_value(&self) -> Value {
        match self {
            Self::Int(number) => (*number).into(),
            Self::String(name) => name.as_str().into(),
        }
    }
}
