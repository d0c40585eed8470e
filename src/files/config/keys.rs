//! The keys of a config type, read from its schema, for telling users where a misplaced key
//! belongs.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

use crate::files::yaml::{UnknownKey, similarity};

/// How similar a key in another section must be, to be suggested over one in the same section.
const MIN_SIMILARITY: f64 = 0.7;

/// Every key of a config type, at any depth.
pub struct SchemaKeys(Vec<SchemaKey>);

struct SchemaKey {
    /// As in `sources.custom[].name`.
    path: String,
    /// Whether it is a list whose default is not empty.
    has_default_items: bool,
    /// Whether it is a string, a number or a boolean that cannot be unset.
    is_scalar: bool,
}

impl SchemaKeys {
    pub fn of<T: JsonSchema>() -> Self {
        // Only a type that contains itself is left as a reference, and that is not followed.
        let settings = SchemaSettings::default().with(|it| it.inline_subschemas = true);
        let schema = settings.into_generator().into_root_schema_for::<T>();
        let mut keys = Self(Vec::new());
        keys.collect(schema.as_value(), "");
        keys
    }

    fn collect(&mut self, schema: &Value, path: &str) {
        let below = |name: &str| match path {
            "" => name.to_owned(),
            _ => format!("{path}.{name}"),
        };
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.0.push(SchemaKey {
                path: below(name),
                has_default_items: !property["default"][0].is_null(),
                is_scalar: matches!(
                    property["type"].as_str(),
                    Some("string" | "integer" | "number" | "boolean")
                ),
            });
            self.collect(property, &below(name));
        }
        if let Some(item) = schema.get("items") {
            self.collect(item, &format!("{path}[]"));
        }
        if let Some(value) = schema.get("additionalProperties") {
            self.collect(value, &below("*"));
        }
        for combinator in ["allOf", "anyOf", "oneOf"] {
            for part in schema[combinator].as_array().into_iter().flatten() {
                self.collect(part, path);
            }
        }
    }

    /// Points `unknown` to a key in another section, if that is more similar than any in its own.
    pub fn add_best_suggestion(&self, mut unknown: UnknownKey) -> UnknownKey {
        let written = &unknown.position.path;
        let by_name = |path: &str| similarity(name(written), name(path));
        let to_beat = unknown.nearest.as_deref().map_or(0.0, by_name);
        let best = (self.0.iter().rev())
            .map(|key| (by_name(&key.path), &key.path))
            .filter(|&(score, _)| score > to_beat && score >= MIN_SIMILARITY)
            .map(|(score, path)| (score, similarity(written, path), path))
            .max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
        if let Some((_, _, path)) = best {
            unknown.nearest = Some(path.clone());
        }
        unknown
    }

    pub fn has_default_items(&self, path: &str) -> bool {
        self.at(path).any(|key| key.has_default_items)
    }

    pub fn is_scalar(&self, path: &str) -> bool {
        self.at(path).any(|key| key.is_scalar)
    }

    /// Finds the keys at `path`, which may have list indexes, as in `sources.custom[2].name`.
    fn at(&self, path: &str) -> impl Iterator<Item = &SchemaKey> {
        let path = without_indexes(path);
        (self.0.iter()).filter(move |key| key.path.eq_ignore_ascii_case(&path))
    }
}

/// Turns `sources.custom[2].name` into `sources.custom[].name`.
pub fn without_indexes(path: &str) -> String {
    let parts = path.split(['[', ']']).step_by(2);
    parts.collect::<Vec<_>>().join("[]")
}

fn name(path: &str) -> &str {
    path.rsplit_once('.').map_or(path, |(_, name)| name)
}
