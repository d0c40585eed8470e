//! Semantic versions, read as loosely as Sprig reads them: `v1.02` is 1.2.0.

use std::{cmp::Ordering, fmt};

use super::error::StepResult;

/// A version as Sprig's `semver` function returns it.
#[derive(Clone, PartialEq)]
pub struct SemVer {
    /// Major, minor and patch.
    pub numbers: [u64; 3],
    pub prerelease: String,
    pub metadata: String,
    pub original: String,
    /// In Go `semver` gives a pointer, and a method such as `IncPatch` a plain value.
    pub is_pointer: bool,
}

/// A version's numbers, prerelease and metadata, if the last two are well formed.
pub fn split(text: &str) -> Option<[&str; 3]> {
    fn suffix(text: &str, mark: char) -> Option<(&str, &str)> {
        let Some((before, suffix)) = text.split_once(mark) else {
            return Some((text, ""));
        };
        let is_valid = |part: &str| {
            !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        suffix.split('.').all(is_valid).then_some((before, suffix))
    }

    let (text, metadata) = suffix(text.strip_prefix('v').unwrap_or(text), '+')?;
    let (numbers, prerelease) = suffix(text, '-')?;
    Some([numbers, prerelease, metadata])
}

impl SemVer {
    pub fn parse(text: &str) -> StepResult<Self> {
        Self::read(text).ok_or_else(|| format!("{text:?} is not a semantic version"))
    }

    fn read(text: &str) -> Option<Self> {
        let [written, prerelease, metadata] = split(text)?;
        let mut numbers = [0; 3];
        for (at, number) in written.split('.').enumerate() {
            *numbers.get_mut(at)? = number.parse().ok()?;
        }
        let has_leading_zero = |part: &str| {
            part.len() > 1 && part.starts_with('0') && part.bytes().all(|b| b.is_ascii_digit())
        };
        (!prerelease.split('.').any(has_leading_zero)).then(|| Self {
            numbers,
            prerelease: prerelease.to_owned(),
            metadata: metadata.to_owned(),
            original: text.to_owned(),
            is_pointer: true,
        })
    }

    /// Compares by semver precedence: metadata is ignored, and a release is greater than its
    /// prereleases.
    pub fn compare(&self, other: &Self) -> Ordering {
        let rank = |version: &Self| (version.numbers, version.prerelease.is_empty());
        let by_prerelease = || self.identifiers().cmp(other.identifiers());
        rank(self).cmp(&rank(other)).then_with(by_prerelease)
    }

    /// The prerelease identifiers. Numeric ones sort first, because `Ok` is less than `Err`.
    fn identifiers(&self) -> impl Iterator<Item = Result<u64, &str>> {
        let parts = self.prerelease.split('.');
        parts.map(|part| part.parse().map_err(|_| part))
    }

    /// The next release that differs in the number at `position`.
    pub fn next(&self, position: usize) -> StepResult<Self> {
        let mut numbers = self.numbers;
        if position < 2 || self.prerelease.is_empty() {
            numbers[position] = numbers[position]
                .checked_add(1)
                .ok_or("it would overflow")?;
        }
        numbers[position + 1..].fill(0);
        let [major, minor, patch] = numbers;
        let prefix = if self.original.starts_with('v') {
            "v"
        } else {
            ""
        };
        Ok(Self {
            is_pointer: false,
            ..Self::parse(&format!("{prefix}{major}.{minor}.{patch}"))?
        })
    }
}

impl fmt::Display for SemVer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.numbers;
        write!(formatter, "{major}.{minor}.{patch}")?;
        for (mark, suffix) in [('-', &self.prerelease), ('+', &self.metadata)] {
            if !suffix.is_empty() {
                write!(formatter, "{mark}{suffix}")?;
            }
        }
        Ok(())
    }
}
