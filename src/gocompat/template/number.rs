//! Numbers read, converted and written as Go and Sprig do.

use std::num::IntErrorKind;

use super::value::Value;

/// Sprig's `int64`, which converts anything that is not a number to 0. Strings are parsed as Go
/// literals, so `0x10` is 16, `010` is 8 and `08` is not a number.
#[expect(
    clippy::cast_possible_truncation,
    reason = "Go's conversions truncate too"
)]
pub fn to_int(value: &Value) -> i64 {
    const RANGE: std::ops::Range<f64> = -9_223_372_036_854_775_808.0..9_223_372_036_854_775_808.0;
    match value {
        Value::Bool(value) => (*value).into(),
        Value::Int(number, _) => *number as i64,
        Value::Float(number) if RANGE.contains(number) => *number as i64,
        // Go leaves this to the processor. This is what x86-64 gives.
        Value::Float(_) => i64::MIN,
        Value::String(text) => {
            let whole = text.rsplit_once('.').filter(|(_, fraction)| {
                !fraction.is_empty() && fraction.bytes().all(|digit| digit == b'0')
            });
            parse_int(whole.map_or(text, |(whole, _)| whole)).unwrap_or(0)
        }
        _ => 0,
    }
}

/// Sprig's `float64`, which converts anything that is not a number to 0.
#[expect(clippy::cast_precision_loss, reason = "Go's conversion rounds too")]
pub fn to_float(value: &Value) -> f64 {
    match value {
        Value::Bool(value) => (*value).into(),
        Value::Int(number, _) => *number as f64,
        Value::Float(number) => *number,
        Value::String(text) => parse_float(text).unwrap_or(0.0),
        _ => 0.0,
    }
}

/// Sprig's `atoi`: decimal only, and the nearest number on overflow.
pub fn atoi(text: &str) -> i64 {
    let (is_negative, digits) = split_sign(text);
    let size = match digits.parse::<u64>() {
        _ if digits.starts_with('+') => 0,
        Ok(size) => size,
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => u64::MAX,
        Err(_) => 0,
    };
    if is_negative {
        0_i64.saturating_sub_unsigned(size)
    } else {
        0_i64.saturating_add_unsigned(size)
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    (
        text.starts_with('-'),
        text.strip_prefix(['-', '+']).unwrap_or(text),
    )
}

/// `text` without its underscores, if each stands between digits or after a base prefix.
fn without_underscores(text: &str, radix: u32) -> Option<String> {
    let is_digit = |character: char| character.is_digit(radix.max(10));
    text.match_indices('_')
        .all(|(at, _)| {
            let follows_prefix = at == 0 && radix != 10;
            (follows_prefix || text[..at].ends_with(is_digit))
                && text[at + 1..].starts_with(is_digit)
        })
        .then(|| text.replace('_', ""))
}

pub fn parse_int(text: &str) -> Option<i64> {
    let (is_negative, text) = split_sign(text);
    let (radix, digits) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &text[2..]),
        [b'0', b'o' | b'O', ..] => (8, &text[2..]),
        [b'0', b'b' | b'B', ..] => (2, &text[2..]),
        [b'0', _, ..] => (8, &text[1..]),
        _ => (10, text),
    };
    let digits = without_underscores(digits, radix).filter(|digits| !digits.starts_with('+'))?;
    let size = i128::from(u64::from_str_radix(&digits, radix).ok()?);
    i64::try_from(if is_negative { -size } else { size }).ok()
}

pub fn parse_float(text: &str) -> Option<f64> {
    let (is_negative, unsigned) = split_sign(text);
    let size = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => parse_hex_float(&without_underscores(&unsigned[2..], 16)?)?,
        [b'0'..=b'9' | b'.', ..] => without_underscores(unsigned, 10)?.parse().ok()?,
        [b'i' | b'I', ..] => return text.parse().ok(),
        _ => return text.eq_ignore_ascii_case("nan").then_some(f64::NAN),
    };
    size.is_finite()
        .then_some(if is_negative { -size } else { size })
}

#[expect(clippy::cast_precision_loss, reason = "rounds to the nearest float")]
fn parse_hex_float(text: &str) -> Option<f64> {
    let (digits, exponent) = text.split_once(['p', 'P'])?;
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let digits = Some(format!("{whole}{fraction}")).filter(|digits| !digits.starts_with('+'))?;
    let exponent = f64::from(exponent.parse::<i32>().ok()?) - 4.0 * fraction.len() as f64;
    Some(u128::from_str_radix(&digits, 16).ok()? as f64 * exponent.exp2())
}

/// The significant digits of a finite `number`, and the decimal exponent of the first. `precision`
/// is the number of digits after the first. Without it, returns the fewest digits that round-trip.
pub fn digits(number: f64, precision: Option<usize>) -> (String, i32) {
    let text = match precision {
        Some(precision) => format!("{:.precision$e}", number.abs()),
        None => shortest(number.abs()),
    };
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.replace('.', ""), exponent.parse().unwrap_or(0))
}

/// The shortest form that round-trips. Of two that are equally close, Rust picks the greater and Go
/// the even one, so this corrects for that.
fn shortest(size: f64) -> String {
    let text = format!("{size:e}");
    let precision = text.find('e').unwrap_or(0).saturating_sub(2);
    let even = format!("{size:.precision$e}");
    if even.parse() == Ok(size) { even } else { text }
}

/// Go's `%e` of a finite `number`, less the sign.
pub fn scientific(number: f64, precision: usize) -> String {
    let (digits, exponent) = digits(number, Some(precision));
    with_exponent(&digits, exponent)
}

/// Go's `%g` of a finite `number`, less the sign.
pub fn general(number: f64, precision: Option<usize>) -> String {
    let precision = precision.map(|precision| precision.max(1));
    let (digits, exponent) = digits(number, precision.map(|precision| precision - 1));
    let digits = &digits[..digits.trim_end_matches('0').len().max(1)];
    if exponent < -4 || usize::try_from(exponent).is_ok_and(|e| e >= precision.unwrap_or(6)) {
        return with_exponent(digits, exponent);
    }
    with_point(digits, exponent)
}

/// Formats `digits` in positional notation, where the first digit has the decimal `exponent`.
pub fn with_point(digits: &str, exponent: i32) -> String {
    let Ok(exponent) = usize::try_from(exponent) else {
        let zeros = "0".repeat(exponent.unsigned_abs() as usize - 1);
        return format!("0.{zeros}{digits}");
    };
    match digits.split_at_checked(exponent + 1) {
        Some((whole, fraction)) if !fraction.is_empty() => format!("{whole}.{fraction}"),
        _ => format!("{digits}{}", "0".repeat(exponent + 1 - digits.len())),
    }
}

pub fn with_exponent(digits: &str, exponent: i32) -> String {
    let (first, rest) = digits.split_at(1);
    let point = if rest.is_empty() { "" } else { "." };
    format!("{first}{point}{rest}e{exponent:+03}")
}
