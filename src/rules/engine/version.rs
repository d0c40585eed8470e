//! Versions as `type: version` compares them.

/// Major, minor and patch. A pre-release or build suffix plays no part in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VersionNumber([u64; 3]);

impl VersionNumber {
    /// Reads `[v]N[.N[.N]][-pre][+build]`.
    ///
    /// The suffixes are ignored, yet checked as strictly as NFD checks them: a rule that fails
    /// there must not start to label or taint nodes here.
    pub fn parse(text: &str) -> Option<Self> {
        let (text, build) = split(text.strip_prefix('v').unwrap_or(text), '+');
        let (numbers, pre_release) = split(text, '-');
        let padded = |part: &str| part.len() > 1 && part.starts_with('0') && is_number(part);
        if !build.is_none_or(is_suffix)
            || !pre_release.is_none_or(|pre| is_suffix(pre) && !pre.split('.').any(padded))
        {
            return None;
        }
        let mut version = [0; 3];
        for (index, number) in numbers.split('.').enumerate() {
            *version.get_mut(index)? = number.parse().ok()?;
        }
        Some(Self(version))
    }
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator)
        .map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn is_number(part: &str) -> bool {
    part.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_suffix(suffix: &str) -> bool {
    suffix
        .split('.')
        .all(|part| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}
