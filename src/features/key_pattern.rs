//! Patterns that match one key or a family of keys.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::names::FEATURE_NAMESPACE;

/// The wildcard in a pattern, which matches any text. No valid key contains it.
pub const ANY_TEXT: char = '*';

/// A key such as `example.com/gpu`, or a pattern such as `gpu-*.present`. A taint's key is
/// `key:Effect`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyPattern(String);

impl KeyPattern {
    pub fn new(pattern: impl Into<String>) -> Self {
        Self(pattern.into())
    }

    pub fn any() -> Self {
        Self::starting_with("")
    }

    pub fn starting_with(prefix: &str) -> Self {
        Self(format!("{prefix}{ANY_TEXT}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_one_key(&self) -> bool {
        !self.0.contains(ANY_TEXT)
    }

    pub fn matches(&self, key: &str) -> bool {
        let mut pieces = self.0.split(ANY_TEXT);
        let Some(rest) = key.strip_prefix(pieces.next().unwrap_or_default()) else {
            return false;
        };
        let Some(last) = pieces.next_back() else {
            return rest.is_empty();
        };
        let middle = rest.strip_suffix(last);
        middle
            .and_then(|middle| pieces.try_fold(middle, |rest, it| Some(rest.split_once(it)?.1)))
            .is_some()
    }

    /// The patterns that match these keys after the default namespace is added to those without
    /// one.
    pub fn qualified(&self) -> Vec<Self> {
        if self.0.contains('/') || *self == Self::any() {
            return vec![self.clone()];
        }
        let in_default = Self(format!("{FEATURE_NAMESPACE}/{}", self.0));
        // A leading `*` may stand for any namespace, the default one included.
        if self.0.starts_with(ANY_TEXT) {
            vec![self.clone()]
        } else if self.is_one_key() {
            vec![in_default]
        } else {
            vec![in_default, self.clone()]
        }
    }
}

impl fmt::Display for KeyPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_the_rest_must_be_there_in_order() {
        for (pattern, key, matches) in [
            ("a", "a", true),
            ("a", "ab", false),
            ("a*", "a", true),
            ("a*a", "a", false),
            ("a*b*c", "a-b-c", true),
            ("a*b*c", "a-c-b", false),
        ] {
            assert_eq!(
                KeyPattern::new(pattern).matches(key),
                matches,
                "{pattern} {key}"
            );
        }
    }

    #[test]
    fn a_star_may_stand_for_a_namespace() {
        let matches = |pattern: &str, key| {
            let qualified = KeyPattern::new(pattern).qualified();
            qualified.iter().any(|it| it.matches(key))
        };
        assert!(matches("gpu", "feature.node.kubernetes.io/gpu") && !matches("gpu", "gpu"));
        assert!(matches("gpu-*", "feature.node.kubernetes.io/gpu-a"));
        assert!(matches("gpu-*", "gpu-a.io/b") && !matches("gpu-*", "a.io/gpu-b"));
        assert!(matches("*.x", "feature.node.kubernetes.io/a.x") && matches("*.x", "a.io/b.x"));
    }
}
