//! Durations as Go writes them.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};

use super::yaml_scalar;
use crate::text::{escape, shorten};

const SECOND: i64 = 1_000_000_000;

/// A duration such as `60s`, `1h30m`, `1.5s` or `-1s`. In a file, a bare number means nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration {
    nanos: i64,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "expected a duration such as 500ms, 60s or 1h30m, under 292 years, found \"{}\"",
    escape(&shorten(.0, 80))
)]
pub struct NotADuration(String);

impl GoDuration {
    pub const fn from_secs(seconds: i64) -> Self {
        Self {
            nanos: seconds.saturating_mul(SECOND),
        }
    }

    /// `None` for zero or less, which NFD's settings use for "never".
    pub fn positive(self) -> Option<Duration> {
        let nanos = u64::try_from(self.nanos).ok()?;
        (nanos > 0).then(|| Duration::from_nanos(nanos))
    }
}

impl FromStr for GoDuration {
    type Err = NotADuration;

    fn from_str(text: &str) -> Result<Self, NotADuration> {
        let nanos = parse(text).ok_or_else(|| NotADuration(text.to_owned()))?;
        Ok(Self { nanos })
    }
}

fn parse(text: &str) -> Option<i64> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total: i128 = 0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
        total = total.checked_add(term(number, unit)?)?;
        rest = after;
        if rest.is_empty() {
            return i64::try_from(if text.starts_with('-') { -total } else { total }).ok();
        }
    }
}

/// The nanoseconds in one `number` of `unit`.
fn term(number: &str, unit: &str) -> Option<i128> {
    let unit = i128::from(match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3600 * SECOND,
        _ => return None,
    });
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') {
        return None;
    }
    // Digits after the 18th are worth less than a nanosecond, even if the unit is hours.
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(unit)? / 10_i128.pow(u32::try_from(fraction.len()).ok()?))
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(DurationVisitor)
    }
}

struct DurationVisitor;

impl de::Visitor<'_> for DurationVisitor {
    type Value = GoDuration;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a duration such as 60s")
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "parts of a nanosecond are dropped, and the cast saturates"
    )]
    fn visit_str<E: de::Error>(self, text: &str) -> Result<GoDuration, E> {
        match yaml_scalar::number(text) {
            Some(nanos) => Ok(GoDuration {
                nanos: nanos as i64,
            }),
            None => text.parse().map_err(E::custom),
        }
    }
}

impl JsonSchema for GoDuration {
    fn schema_name() -> Cow<'static, str> {
        "GoDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number"] })
    }
}
