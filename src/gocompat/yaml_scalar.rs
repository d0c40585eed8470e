//! What a scalar's text means in YAML 1.1, as Go reads it.

pub fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}

pub fn boolean(text: &str) -> Option<bool> {
    match text {
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "y" | "Y" | "on" | "On" | "ON" => {
            Some(true)
        }
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "n" | "N" | "off" | "Off" | "OFF" => {
            Some(false)
        }
        _ => None,
    }
}

/// A whole number, as in `-12`, `1_000`, `0x1f`, `0300` (octal) or `1e3`.
pub fn integer(text: &str) -> Option<i128> {
    // Below this limit an `f64` represents integers exactly, and prints them without a point.
    let whole = || float(text).filter(|float| float.abs() < 9e15);
    digits(text).or_else(|| whole()?.to_string().parse().ok())
}

/// Any finite number.
#[expect(clippy::cast_precision_loss, reason = "a float is what was asked for")]
pub fn number(text: &str) -> Option<f64> {
    digits(text).map(|n| n as f64).or_else(|| float(text))
}

/// The string that Go makes of the unquoted scalar `text` for a string field, if it differs from
/// `text`. For example, `yes` becomes `true`.
#[expect(clippy::cast_possible_truncation, reason = "Go rounds to 32 bits here")]
pub fn respelled(text: &str) -> Option<String> {
    let fraction = || {
        // Go would write a larger float with `e+`, which is not valid in a label. Such text is more
        // likely a hash than a number, so it is left as it is.
        let float = float(text).filter(|float| float.abs() < 1e6)? as f32;
        let scientific = format!("{float:e}");
        Some(match scientific.split_once("e-") {
            Some((digits, exponent)) if float.abs() < 1e-4 => format!("{digits}e-{exponent:0>2}"),
            _ => float.to_string(),
        })
    };
    (boolean(text).map(|it| it.to_string()))
        .or_else(|| integer(text).map(|it| it.to_string()))
        .or_else(fraction)
        .filter(|spelled| spelled != text)
}

/// Like [`respelled`], for a field of type `any`, in which Go decodes every number as a `float64`.
pub fn respelled_untyped(text: &str) -> Option<String> {
    (boolean(text).map(|it| it.to_string()))
        .or_else(|| number(text).map(|it| it.to_string()))
        .filter(|spelled| spelled != text)
}

/// `text` without its `_` separators, if it starts as a number does.
fn numeral(text: &str) -> Option<String> {
    text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        .then(|| text.replace('_', "").to_ascii_lowercase())
}

fn digits(text: &str) -> Option<i128> {
    let text = numeral(text)?;
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (digits, radix) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0o", digits)) => (digits, 8),
        Some(("0b", digits)) => (digits, 2),
        _ if unsigned.starts_with('0') => (unsigned, 8),
        _ => (unsigned, 10),
    };
    if digits.starts_with('+') {
        return None;
    }
    let size = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Some(if text.starts_with('-') { -size } else { size })
}

fn float(text: &str) -> Option<f64> {
    let float: f64 = numeral(text)?.parse().ok()?;
    float.is_finite().then_some(float)
}
