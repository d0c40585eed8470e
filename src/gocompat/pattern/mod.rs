//! Regular expressions as Go reads them (RE2), since that is what users' rules were written for.

#[cfg(test)]
mod tests;
mod translate;

use std::{borrow::Cow, fmt, str::FromStr};

use regex::{Regex, RegexBuilder};
use regex_automata::nfa::thompson::NFA;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text;

/// The longest pattern, in bytes.
pub const MAX_PATTERN_BYTES: usize = 64 << 10;
/// The limit on the memory of a compiled pattern. Its search cache has the same limit again.
pub const MAX_COMPILED_BYTES: usize = 4 << 20;

/// A pattern that cannot be used. It reads as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid regular expression \"{pattern}\": {cause}")]
pub struct PatternError {
    pattern: String,
    cause: String,
}

/// Compiles `pattern`, which is in Go's syntax. The result is not anchored, and its `as_str` is a
/// translation that is not meant for users.
pub fn compile(pattern: &str) -> Result<Regex, PatternError> {
    build(pattern).map_err(|cause| PatternError {
        pattern: text::escape(&text::shorten(pattern, 80)),
        cause: text::escape(&text::shorten(&cause, 120)),
    })
}

/// Estimates the bytes that [`compile`] would keep for `pattern`, or allocate before refusing it.
pub fn weigh(pattern: &str) -> usize {
    let translated = (pattern.len() <= MAX_PATTERN_BYTES).then(|| translate::from_go(pattern));
    let Some(Ok(translated)) = translated else {
        return 0;
    };
    let limited = NFA::config().nfa_size_limit(Some(MAX_COMPILED_BYTES));
    match NFA::compiler().configure(limited).build(&translated) {
        // It is compiled once for each direction.
        Ok(automaton) => 2 * automaton.memory_usage(),
        Err(error) => error.size_limit().unwrap_or_default(),
    }
}

fn build(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    RegexBuilder::new(&translate::from_go(pattern)?)
        .size_limit(MAX_COMPILED_BYTES)
        .dfa_size_limit(MAX_COMPILED_BYTES)
        .build()
        .map_err(|error| match error {
            // Keep only the last line. The others quote the translated pattern, which the user
            // never wrote.
            regex::Error::Syntax(drawing) => {
                let last = drawing.lines().last().unwrap_or_default();
                last.trim_start_matches("error: ").to_owned()
            }
            _ => format!("it compiles to more than {MAX_COMPILED_BYTES} bytes"),
        })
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
