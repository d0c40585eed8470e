//! Errors and warnings about a file. Each message is one line, with the user's text escaped.

use std::{fmt, io, sync::Arc};

use super::retired;
use crate::text::{escape, shorten};

/// The most of a path, a value or a cause that a message shows, in bytes.
const MAX_SHOWN: usize = 500;

fn shown(text: &str) -> String {
    escape(&shorten(text, MAX_SHOWN))
}

/// Why a file cannot be read or decoded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: cannot read it: {cause}", shown(.file))]
    Read { file: Arc<str>, cause: io::Error },
    #[error("{}: larger than the limit of {} MiB", shown(.file), .limit >> 20)]
    TooLarge { file: Arc<str>, limit: usize },
    #[error("{position}: {}", shown(.cause))]
    Invalid {
        position: FilePosition,
        cause: String,
    },
}

impl Error {
    /// Whether there is no such file.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Read { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// A position in a file. Displays as `FILE:LINE: path.to.key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FilePosition {
    pub file: Arc<str>,
    pub line: usize,
    /// As in `spec.rules[2].name`; empty for a whole document.
    pub path: String,
}

impl FilePosition {
    pub(super) fn new(file: &Arc<str>, line: usize, path: String) -> Self {
        let file = Arc::clone(file);
        Self { file, line, path }
    }
}

impl fmt::Display for FilePosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", shown(&self.file), self.line)?;
        if !self.path.is_empty() {
            write!(f, ": {}", shown(&self.path))?;
        }
        Ok(())
    }
}

/// A key that the decoded type does not have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownKey {
    pub position: FilePosition,
    /// The path of the known key that is most similar to it.
    pub nearest: Option<String>,
}

impl fmt::Display for UnknownKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(replacement) = retired::replacement(&self.position.path) {
            return write!(
                f,
                "{}: NFD has retired this key; {replacement}",
                self.position
            );
        }
        write!(f, "{}: unknown key", self.position)?;
        match &self.nearest {
            Some(nearest) if nearest.eq_ignore_ascii_case(&self.position.path) => {
                write!(f, "; write {} once, as nested keys", shown(nearest))
            }
            Some(nearest) => write!(f, "; the nearest real one is {}", shown(nearest)),
            None => Ok(()),
        }
    }
}

/// How similar two keys are, from 0 to 1, ignoring case.
pub fn similarity(a: &str, b: &str) -> f64 {
    let [a, b] = [a, b].map(|key| shorten(key, MAX_SHOWN).to_ascii_lowercase());
    strsim::normalized_damerau_levenshtein(&a, &b)
}

/// The key in `known` that is most similar to `key`. Of several, it is the first.
pub(super) fn nearest<'a>(key: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.map(|it| (similarity(key, it), it));
    Some(scored.min_by(|a, b| b.0.total_cmp(&a.0))?.1)
}

/// Unquoted text, such as `0300` or `yes`, that NFD takes for a number or a boolean, and then spells
/// differently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AmbiguousScalar {
    pub position: FilePosition,
    pub written: String,
    pub by_nfd: String,
    /// Whether it was taken as written, and not as NFD takes it.
    pub as_written: bool,
}

impl fmt::Display for AmbiguousScalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (written, by_nfd) = (shown(&self.written), shown(&self.by_nfd));
        write!(f, "{}: {written} ", self.position)?;
        if self.as_written {
            write!(f, "is taken as written, but NFD reads it as {by_nfd}")?;
        } else {
            write!(f, "is taken as {by_nfd}, as in NFD")?;
        }
        f.write_str("; put the one you mean in quotes")
    }
}
