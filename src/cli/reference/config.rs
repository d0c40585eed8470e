//! Writes the reference's sections on config keys. Each type's schema says which keys there are.
//! The comments of its example in `config/` say what they mean, and other tests check that the
//! example has the defaults.

use std::{collections::BTreeMap, fs};

use regex::Regex;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

use super::{prose, row};
use crate::files::config::{self, ConfigSource};

/// Keys whose sub-keys are not listed. Those are Kubernetes's or the rules', and have pages of
/// their own.
const OPAQUE: [&str; 2] = [
    "restrictions.nodeFeatureNamespaceSelector",
    "sources.custom",
];

/// The section on `config/{name}.yaml`.
pub fn section<T: JsonSchema>(name: &str, title: &str) -> String {
    let path = format!("{}/config/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    let comments = comments(&fs::read_to_string(&path).unwrap());
    let source = ConfigSource::new(Some(path.into()), "");
    let example = config::load::<BTreeMap<String, Value>>(&source)
        .unwrap()
        .value;
    let example = Value::from_iter(example);

    let settings = SchemaSettings::default().with(|it| it.inline_subschemas = true);
    let schema = settings.into_generator().into_root_schema_for::<T>();
    let mut text = format!(
        "\n### {title}\n\n[`config/{name}.yaml`](../config/{name}.yaml) is an example.\n\n\
         | Key | Default | Meaning |\n|---|---|---|\n"
    );
    for (key, schema) in leaves(schema.as_value(), "") {
        let default = key.split('.').fold(&example, |value, name| &value[name]);
        let default = [default, &schema["default"]]
            .into_iter()
            .find(|it| !it.is_null());
        // Read without a type, every scalar is a string.
        let default = default.map(|it| match it.as_str() {
            Some(text) if !text.is_empty() => format!("`{text}`"),
            _ => format!("`{}`", it.to_string().replace("\",\"", "\", \"")),
        });
        let meaning = match comments.get(&key.replace("[]", "")) {
            Some(comment) if !comment.is_empty() => comment,
            None if *schema == Value::Bool(true) => "Accepted, and has no effect.",
            _ => schema["description"].as_str().unwrap_or_default(),
        };
        text += &row(&[
            &format!("`{key}`"),
            &default.unwrap_or_default(),
            &prose(meaning),
        ]);
    }
    text
}

/// Lists the keys that have no sub-keys, by a path such as `a.b[].c`, each with its schema.
fn leaves<'a>(schema: &'a Value, path: &str) -> Vec<(String, &'a Value)> {
    let options = schema["anyOf"].as_array().into_iter().flatten();
    let shapes = options.chain([schema]).filter(|_| !OPAQUE.contains(&path));
    let parents = shapes.flat_map(|shape| [(shape, ""), (&shape["items"], "[]")]);
    let mut found = Vec::new();
    for (parent, mark) in parents {
        for (name, below) in parent["properties"].as_object().into_iter().flatten() {
            found.extend(leaves(
                below,
                format!("{path}{mark}.{name}").trim_start_matches('.'),
            ));
        }
    }
    if found.is_empty() {
        found.push((path.into(), schema));
    }
    found
}

/// Finds the comment above and beside each key of `example`, even a key that is commented out.
/// Consecutive keys share the comment above the first.
fn comments(example: &str) -> BTreeMap<String, String> {
    let key = Regex::new(r"^( *)(?:# ( *))?(- )?([a-z]\w*):(?: [^#]*)?(?:# (.*))?$").unwrap();
    let mut found = BTreeMap::new();
    let mut parents: Vec<(usize, &str)> = Vec::new();
    let (mut above, mut is_used) = (Vec::new(), false);
    for line in example.lines() {
        // A sentence may start with a word and a colon too.
        let entry = key.captures(line);
        if let Some(entry) = entry.filter(|_| !line.trim_end().ends_with([',', '.'])) {
            let indent = (1..=3)
                .filter_map(|group| entry.get(group))
                .map(|it| it.len())
                .sum();
            if parents.last().is_some_and(|&(last, _)| last != indent) && is_used {
                above.clear();
            }
            parents.retain(|&(outer, _)| outer < indent);
            parents.push((indent, entry.get(4).unwrap().as_str()));
            let path: Vec<_> = parents.iter().map(|&(_, name)| name).collect();
            let words = above
                .iter()
                .copied()
                .chain(entry.get(5).map(|it| it.as_str()));
            let words: Vec<_> = words.flat_map(str::split_whitespace).collect();
            found
                .entry(path.join("."))
                .or_insert_with(|| words.join(" "));
            is_used = true;
        } else {
            let comment = line.trim().strip_prefix('#');
            if std::mem::take(&mut is_used) || comment.is_none() {
                above.clear();
            }
            above.extend(comment);
        }
    }
    found
}
