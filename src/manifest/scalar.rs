//! The meaning of an unquoted scalar, by the YAML 1.1 rules of the Go library that Kubernetes uses.

use serde_json::Value;

/// `None` for infinity and NaN, which JSON cannot hold.
pub fn plain(text: &str) -> Option<Value> {
    Some(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        ".nan" | ".NaN" | ".NAN" => return None,
        _ if matches!(unsigned(text), ".inf" | ".Inf" | ".INF") => return None,
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

/// For a scalar with a standard tag, such as `int` for `!!int`. `None` if the text is not of that type.
pub fn tagged(tag: &str, text: &str) -> Option<Value> {
    match tag {
        "null" => plain(text).filter(Value::is_null),
        "bool" => plain(text).filter(Value::is_boolean),
        "int" | "float" => plain(text).filter(|value| value.is_number() && (tag == "float" || !value.is_f64())),
        "binary" => {
            let bytes = crate::model::decode_base64(&text.replace(' ', ""))?;
            Some(String::from_utf8_lossy(&bytes).into())
        }
        _ => Some(text.into()),
    }
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}

pub fn number(text: &str) -> Option<Value> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| {
        // JSON's parser wants a digit on each side of the point and no leading zero, but is already linked.
        let (mantissa, exponent) = unsigned(&text).split_once(['e', 'E']).unwrap_or((unsigned(&text), "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = format!("{whole}{fraction}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let sign = if text.starts_with('-') { "-" } else { "" };
        let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
        let float: Value = serde_json::from_str(&format!("{sign}{whole}.{fraction}0e{exponent}")).ok()?;
        // Go writes 1.0 as 1, which then serves as an integer.
        Some(float.to_string().strip_suffix(".0").and_then(integer).unwrap_or(float))
    })
}

fn integer(text: &str) -> Option<Value> {
    let body = unsigned(text);
    let (radix, prefix) = match body.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, 2),
        [b'0', b'o' | b'O', ..] => (8, 2),
        [b'0', b'b' | b'B', ..] => (2, 2),
        [b'0', ..] => (8, 0),
        _ => (10, 0),
    };
    let size = u64::from_str_radix(body.get(prefix..).filter(|digits| !digits.starts_with('+'))?, radix).ok()?;
    if text.starts_with('-') { 0i64.checked_sub_unsigned(size).map(Value::from) } else { Some(size.into()) }
}
