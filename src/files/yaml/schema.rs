//! Checks a document against a chart's JSON schema, and gives the line of each mistake.
//!
//! It knows the keywords that catch typing mistakes. It leaves out `required`, since values are merged
//! into the chart's defaults, and those that combine schemas, such as `allOf` and `if`.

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
            let position = FilePosition::new(self.file, node.line, path.into());
            return (self.mistakes).push(Error::Invalid { position, cause }.to_string());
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

    fn check_entry(&mut self, entry: &MapEntry, map: &'a Value, parent: &str) {
        let dot = if parent.is_empty() { "" } else { "." };
        let path_to = |key: &str| format!("{parent}{dot}{key}");
        let (known, path) = (&map["properties"], path_to(&entry.key));
        let schema = (known.get(&*entry.key)).unwrap_or(&map["additionalProperties"]);
        if *schema != false {
            return self.check(&entry.node, schema, &path);
        }
        let known = known.as_object().into_iter().flat_map(|it| it.keys());
        let unknown = UnknownKey {
            position: FilePosition::new(self.file, entry.node.line, path),
            nearest: nearest(&entry.key, known.map(String::as_str)).map(path_to),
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
        "integer" => value.as_f64().is_some_and(|it| it.fract() == 0.0),
        "number" => value.is_number(),
        "object" => value.is_object(),
        "string" => value.is_string(),
        _ => false,
    }
}
