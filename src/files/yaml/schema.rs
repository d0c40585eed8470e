//! Checks a document against a chart's JSON schema, and gives the line of each mistake.
//!
//! It knows the keywords that catch typing mistakes. Values are merged into the chart's defaults, so a
//! key that is `required` is missed only if it is null, and conditions (`if`) are left out.

use std::sync::Arc;

use regex::Regex;
use serde_json::{Value, json};

use super::{
    Error, FilePosition, UnknownKey,
    messages::nearest,
    tree::{MapEntry, YamlNode, YamlValue},
};
use crate::gocompat::yaml_scalar;

pub struct SchemaCheck<'a> {
    pub file: &'a Arc<str>,
    /// The whole schema, which `$ref`s point into.
    pub root: &'a Value,
    pub mistakes: Vec<String>,
}

impl<'a> SchemaCheck<'a> {
    pub fn check(&mut self, node: &YamlNode, schema: &'a Value, path: &str) {
        let target = |it: &str| self.root.pointer(it.strip_prefix('#')?);
        let schema = schema["$ref"].as_str().and_then(target).unwrap_or(schema);
        if let Some(cause) = shallow_value(node).and_then(|it| why_invalid(&it, schema)) {
            return self.add(node, path, cause);
        }
        for part in schema["allOf"].as_array().into_iter().flatten() {
            self.check(node, part, path);
        }
        match &node.value {
            YamlValue::Map(entries) => {
                for entry in entries.iter() {
                    self.check_entry(entry, schema, path);
                }
            }
            YamlValue::List(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.check(item, &schema["items"], &format!("{path}[{index}]"));
                }
            }
            YamlValue::Null | YamlValue::Text { .. } => {}
        }
    }

    fn add(&mut self, node: &YamlNode, path: &str, cause: String) {
        let position = FilePosition::new(self.file, node.line, path.into());
        (self.mistakes).push(Error::Invalid { position, cause }.to_string());
    }

    fn check_entry(&mut self, entry: &MapEntry, map: &'a Value, parent: &str) {
        let dot = if parent.is_empty() { "" } else { "." };
        let path_to = |key: &str| format!("{parent}{dot}{key}");
        let (key, path) = (json!(*entry.key), path_to(&entry.key));
        let schema = (map["properties"].get(&*entry.key)).unwrap_or(&map["additionalProperties"]);
        let listed = map["propertyNames"]["enum"].as_array();
        if *schema != false && listed.is_none_or(|all| all.contains(&key)) {
            let is_required = (map["required"].as_array()).is_some_and(|all| all.contains(&key));
            let is_removed = is_required && entry.node.is_null();
            let cause =
                is_removed.then(|| "it needs a value; leave the key out for the default".into());
            return match cause.or_else(|| why_invalid(&key, &map["propertyNames"])) {
                Some(cause) => self.add(&entry.node, &path, cause),
                None => self.check(&entry.node, schema, &path),
            };
        }
        let properties = map["properties"]
            .as_object()
            .into_iter()
            .flat_map(|it| it.keys());
        let listed = listed.into_iter().flatten().filter_map(Value::as_str);
        let known = properties.map(String::as_str).chain(listed);
        let unknown = UnknownKey {
            position: FilePosition::new(self.file, entry.node.line, path),
            nearest: nearest(&entry.key, known).map(path_to),
        };
        self.mistakes.push(unknown.to_string());
    }
}

/// The node as Helm reads it, without its children. `None` for a null, which only removes a default.
fn shallow_value(node: &YamlNode) -> Option<Value> {
    Some(match &node.value {
        YamlValue::Null => return None,
        YamlValue::List(_) => json!([]),
        YamlValue::Map(_) => json!({}),
        YamlValue::Text { text, bare } => (yaml_scalar::boolean(text).map(Value::from))
            .or_else(|| Some(i64::try_from(yaml_scalar::integer(text)?).ok()?.into()))
            .or_else(|| yaml_scalar::number(text).map(Value::from))
            .filter(|_| *bare)
            .unwrap_or_else(|| json!(**text)),
    })
}

fn why_invalid(value: &Value, schema: &Value) -> Option<String> {
    let types = (schema["type"].as_array().into_iter().flatten()).chain([&schema["type"]]);
    let types: Vec<_> = types.filter_map(Value::as_str).collect();
    if !types.is_empty() && !types.iter().any(|name| has_type(value, name)) {
        return Some(format!("its type must be {}", types.join(" or ")));
    }
    if let Some(choices) = schema["enum"].as_array().filter(|it| !it.contains(value)) {
        return Some(format!("it must be one of {}", json!(choices)));
    }
    if let Some(only) = schema.get("const").filter(|it| *it != value) {
        return Some(format!("it must be {only}"));
    }
    if let Some(forbidden) = schema
        .get("not")
        .filter(|it| why_invalid(value, it).is_none())
    {
        return Some(format!("it must not match {forbidden}"));
    }
    let bound = |keyword| value.as_f64().zip(schema[keyword].as_f64());
    if let Some((_, least)) = bound("minimum").filter(|(number, least)| number < least) {
        return Some(format!("it must be at least {least}"));
    }
    if let Some((_, most)) = bound("maximum").filter(|(number, most)| number > most) {
        return Some(format!("it must be at most {most}"));
    }
    let pattern = Regex::new(schema["pattern"].as_str()?).ok()?;
    (!pattern.is_match(value.as_str()?)).then(|| format!("it must match {pattern}"))
}

fn has_type(value: &Value, name: &str) -> bool {
    match name {
        "array" => value.is_array(),
        "boolean" => value.is_boolean(),
        "integer" => value.is_i64(),
        "number" => value.is_number(),
        "object" => value.is_object(),
        "string" => value.is_string(),
        _ => false,
    }
}
