//! Keys that earlier versions of NFD read, and that users' files may still have.

/// Each key's name, and what to do instead.
const RETIRED_KEYS: [(&str, &str); 3] = [
    (
        "autoDefaultNs",
        "remove it, and if it is false, give the master --disable-auto-prefix",
    ),
    (
        "matchOn",
        "write the conditions with matchFeatures or matchAny, and the label with labels",
    ),
    (
        "resourceLabels",
        "give each resource with extendedResources in a NodeFeatureRule",
    ),
];

/// What to do instead, if the key at `path` is a retired one.
pub fn replacement(path: &str) -> Option<&'static str> {
    let name = path.rsplit('.').next()?;
    RETIRED_KEYS
        .into_iter()
        .find_map(|(key, replacement)| key.eq_ignore_ascii_case(name).then_some(replacement))
}
