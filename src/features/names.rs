//! Kubernetes' syntax for keys and label values, and the namespace that bare keys get.

use crate::text;

/// The namespace of built-in labels, and of keys that are written without one.
pub const FEATURE_NAMESPACE: &str = "feature.node.kubernetes.io";

/// Why the API server would refuse a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyntaxError {
    #[error("the part before '/' must be a lower-case DNS name of at most 253 characters")]
    Namespace,
    #[error(
        "the name must be 1 to 63 letters, digits, '-', '_' or '.', and start and end with a letter or digit"
    )]
    Name,
    #[error(
        "the value must be at most 63 letters, digits, '-', '_' or '.', and start and end with a letter or digit"
    )]
    Value,
}

/// Splits `namespace/name`.
pub fn split(key: &str) -> (Option<&str>, &str) {
    // Nearly all keys are in that namespace, and comparing is quicker than searching.
    let parts = in_feature_namespace(key).map(|name| (FEATURE_NAMESPACE, name));
    (parts.or_else(|| key.split_once('/')))
        .map_or((None, key), |(namespace, name)| (Some(namespace), name))
}

/// The name of `key`, if it is written with [`FEATURE_NAMESPACE`].
pub fn in_feature_namespace(key: &str) -> Option<&str> {
    key.strip_prefix(FEATURE_NAMESPACE)?.strip_prefix('/')
}

/// Checks the key of a label, an annotation, a taint or a resource.
pub fn check_key(key: &str) -> Result<(), SyntaxError> {
    let (namespace, name) = split(key);
    if namespace.is_some_and(|namespace| namespace != FEATURE_NAMESPACE && !is_dns_name(namespace))
    {
        return Err(SyntaxError::Namespace);
    }
    is_word(name).then_some(()).ok_or(SyntaxError::Name)
}

/// Checks the value of a label or a taint.
pub fn check_value(value: &str) -> Result<(), SyntaxError> {
    (value.is_empty() || is_word(value))
        .then_some(())
        .ok_or(SyntaxError::Value)
}

/// Whether `name` is an RFC 1123 subdomain, as the names of Nodes are.
pub fn is_dns_name(name: &str) -> bool {
    let edge = |c: &u8| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 253
        && name.as_bytes().split(|&c| c == b'.').all(|part| {
            part.first().is_some_and(edge)
                && part.last().is_some_and(edge)
                && part.iter().all(|c| edge(c) || *c == b'-')
        })
}

/// For flags that name an object.
pub fn parse_dns_name(name: &str) -> Result<String, &'static str> {
    is_dns_name(name)
        .then(|| name.into())
        .ok_or("give a name of lower-case letters, digits, '-' and '.'")
}

fn is_word(word: &str) -> bool {
    let (word, edge) = (word.as_bytes(), u8::is_ascii_alphanumeric);
    word.len() <= 63
        && word.first().is_some_and(edge)
        && word.last().is_some_and(edge)
        && (word.iter()).all(|c| edge(c) || matches!(c, b'-' | b'_' | b'.'))
}

/// `key`, in [`FEATURE_NAMESPACE`] unless it names another.
pub fn qualify(key: &str) -> String {
    if split(key).0.is_some() {
        key.to_owned()
    } else {
        [FEATURE_NAMESPACE, "/", key].concat()
    }
}

/// The pairs of one map, with every key qualified. A key with an explicit namespace overrides the same
/// key without one, so `has_key` must say which keys the map has.
pub fn qualify_all<'a>(
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
    has_key: impl Fn(&str) -> bool,
) -> impl Iterator<Item = (String, String)> {
    pairs.filter_map(move |(key, value)| {
        let full = qualify(key);
        (full.len() == key.len() || !has_key(&full)).then(|| (full, value.into()))
    })
}

/// Returns `; did you mean OTHER?` for the closest match to `name` in `known`, or an empty string
/// if none is close.
pub fn hint<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name = text::shorten(name, 320).to_lowercase();
    let distance = |other: &str| {
        let other = text::shorten(other, 320).to_lowercase();
        // Users most often omit or mistake the namespace, so it only breaks ties.
        let names = strsim::osa_distance(split(&name).1, split(&other).1);
        (names, split(&name).0 != split(&other).0)
    };
    let near = (split(&name).1.len() / 4).clamp(1, 4) + 1;
    let nearest = known
        .into_iter()
        .map(|other| (distance(other), other))
        .min();
    nearest
        .filter(|&((distance, _), _)| distance <= near)
        .map(|(_, other)| format!("; did you mean {}?", text::escape(other)))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_the_api_servers_syntax() {
        for key in ["a", "A.b_c-9", "vendor.io/x", &"n".repeat(63)] {
            assert_eq!(check_key(key), Ok(()), "{key}");
        }
        for key in [
            "",
            "-a",
            "a b",
            "a,b",
            "é",
            "vendor.io/",
            "a/b/c",
            &"n".repeat(64),
        ] {
            assert_eq!(check_key(key), Err(SyntaxError::Name), "{key}");
        }
        for key in ["/x", "Vendor.io/x", "a..b/x", "a_b/x", "a-.b/x"] {
            assert_eq!(check_key(key), Err(SyntaxError::Namespace), "{key}");
        }
    }

    #[test]
    fn a_value_may_be_empty() {
        assert_eq!(check_value(""), Ok(()));
        assert_eq!(check_value("v8+"), Err(SyntaxError::Value));
    }

    #[test]
    fn a_spelled_out_namespace_beats_the_bare_twin() {
        let pairs = [
            ("a", "bare"),
            ("z", "bare"),
            ("feature.node.kubernetes.io/a", "full"),
            ("feature.node.kubernetes.io/z", "full"),
        ];
        let has_key = |key: &str| pairs.iter().any(|it| it.0 == key);
        let values = qualify_all(pairs.into_iter(), has_key).map(|(_, value)| value);
        assert_eq!(values.collect::<Vec<_>>(), ["full", "full"]);
    }
}
