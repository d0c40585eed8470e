//! Regular expressions as Go reads them (RE2), since that is what users' rules were written for.

mod case_folding;
mod matcher;
#[cfg(test)]
mod tests;
mod translate;

use std::{borrow::Cow, fmt, str::FromStr};

use regex::{Regex, RegexBuilder};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use self::{case_folding::folded_code_points, matcher::Matcher};
use crate::text;

/// The longest pattern, in bytes.
pub const MAX_PATTERN_BYTES: usize = 64 << 10;
/// The limit on the memory of a compiled pattern.
pub const MAX_COMPILED_BYTES: usize = 4 << 20;
/// The limit on a pattern's lazy DFA, of which each thread that searches with it may have a copy.
const MAX_DFA_BYTES: usize = 32 << 10;
/// Parsing expands each class such as `\pL` to kilobytes, before [`MAX_COMPILED_BYTES`] applies.
const MAX_UNICODE_CLASSES: usize = 1000;

/// A pattern that cannot be used. It reads as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid regular expression \"{pattern}\": {cause}")]
pub struct PatternError {
    pattern: String,
    cause: String,
}

impl PatternError {
    fn new(pattern: &str, cause: &str) -> Self {
        Self {
            pattern: text::escape(&text::shorten(pattern, 80)),
            cause: text::escape(&text::shorten(cause, 120)),
        }
    }

    /// Whether compiling was given up at [`MAX_COMPILED_BYTES`].
    pub fn is_too_large(&self) -> bool {
        self.cause == too_large()
    }
}

/// Compiles `pattern`, which is in Go's syntax. The result is not anchored, and its `as_str` is a
/// translation that is not meant for users.
pub fn compile(pattern: &str) -> Result<Regex, PatternError> {
    build(pattern).map_err(|cause| PatternError::new(pattern, &cause))
}

fn build(pattern: &str) -> Result<Regex, String> {
    RegexBuilder::new(&translate_bounded(pattern)?)
        .size_limit(MAX_COMPILED_BYTES)
        .dfa_size_limit(MAX_DFA_BYTES)
        .build()
        .map_err(|error| match error {
            regex::Error::Syntax(drawing) => syntax_cause(&drawing),
            _ => too_large(),
        })
}

/// Translates `pattern` from Go's syntax, unless even parsing it would take too much.
fn translate_bounded(pattern: &str) -> Result<String, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    if pattern.matches(r"\p").count() + pattern.matches(r"\P").count() > MAX_UNICODE_CLASSES {
        return Err(too_large());
    }
    translate::from_go(pattern)
}

/// Keeps only the last line of a syntax error. The others quote the translated pattern, which the
/// user never wrote.
fn syntax_cause(drawing: &str) -> String {
    let last = drawing.lines().last().unwrap_or_default();
    last.trim_start_matches("error: ").to_owned()
}

fn too_large() -> String {
    format!("it compiles to more than {MAX_COMPILED_BYTES} bytes")
}

/// A compiled pattern that compares, prints and serializes as it was written.
#[derive(Clone)]
pub struct Pattern {
    source: String,
    regex: Regex,
}

impl Pattern {
    /// Whether the pattern matches anywhere in `text`.
    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }
}

impl FromStr for Pattern {
    type Err = PatternError;

    fn from_str(source: &str) -> Result<Self, PatternError> {
        Ok(Self {
            regex: compile(source)?,
            source: source.to_owned(),
        })
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl Eq for Pattern {}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pattern").field(&self.source).finish()
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.source)
    }
}

impl JsonSchema for Pattern {
    fn schema_name() -> Cow<'static, str> {
        "Pattern".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}
