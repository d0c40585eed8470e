//! Reads YAML or JSON files, and decodes them as Go's Kubernetes libraries do.
//!
//! - A struct's keys match in any case; a map's keys are exact. Of repeated keys the last wins.
//! - A struct's key with no value has its default, if there is one. Any other null is `None`,
//!   false, 0, or the empty string, list or map.
//! - A scalar has no type until one is asked for: `yes` is true to a `bool`, and `0300` is `"0300"`
//!   to a `String` and to `deserialize_any`. So `#[serde(flatten)]` and `#[serde(untagged)]`, which
//!   go through `deserialize_any`, can hold only strings.
//! - [`Document::decode_config`] follows Go further: there, `0300` is `"192"` and `yes` is `"true"`.

mod decode;
mod input;
mod messages;
mod retired;
mod schema;
#[cfg(test)]
mod tests;
mod tree;

use std::{path::Path, sync::Arc};

use serde::{Deserialize, de::DeserializeOwned};

pub use self::{
    input::read_bytes,
    messages::{AmbiguousScalar, Error, FilePosition, UnknownKey, similarity},
};
use self::{
    schema::SchemaCheck,
    tree::{YamlNode, YamlValue},
};

/// The largest file, in bytes: room for the NodeFeatures of some hundreds of nodes.
pub const MAX_BYTES: usize = 64 << 20;

/// Reads the documents in the file at `path`, without the empty ones.
pub fn read(path: &Path) -> Result<Vec<Document>, Error> {
    parse(&path.to_string_lossy(), &read_bytes(path, MAX_BYTES)?)
}

/// Reads the text of `path`, which may be a pipe. More than `limit` bytes is an error.
pub fn read_text(path: &Path, limit: usize) -> Result<String, Error> {
    let bytes = read_bytes(path, limit)?;
    let text =
        input::to_text(&bytes).map_err(|error| error.in_file(&path.to_string_lossy().into()));
    Ok(text?.into_owned())
}

/// Parses the documents in `bytes`, without the empty ones. `name` is the file's name in messages.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Document>, Error> {
    let file = Arc::from(name);
    if bytes.len() > MAX_BYTES {
        let limit = MAX_BYTES;
        return Err(Error::TooLarge { file, limit });
    }
    let roots = input::to_text(bytes)
        .and_then(|text| tree::build(&text))
        .map_err(|error| error.in_file(&file))?;
    let document = |root| Document {
        file: Arc::clone(&file),
        root,
        kind: None,
    };
    Ok(roots.into_iter().map(document).collect())
}

/// Replaces each Kubernetes list in `documents`, such as a `List` or a `NodeFeatureList`, by its
/// items.
pub fn objects(documents: Vec<Document>) -> Vec<Document> {
    let mut objects = Vec::new();
    for document in documents {
        match document.items() {
            Some(items) => objects.extend(self::objects(items)),
            None => objects.push(document),
        }
    }
    objects
}

/// An error in a file's encoding, syntax or size, before the file's name is added to it.
struct ParseFailure {
    line: usize,
    cause: String,
}

impl ParseFailure {
    fn in_file(self, file: &Arc<str>) -> Error {
        Error::Invalid {
            position: FilePosition::new(file, self.line, String::new()),
            cause: self.cause,
        }
    }
}

/// One document of a file, or one item of a Kubernetes list.
#[derive(Clone, Debug)]
pub struct Document {
    file: Arc<str>,
    root: YamlNode,
    /// The kind that the enclosing list implies.
    kind: Option<String>,
}

/// A decoded value, and the parts of its document that may deserve a warning. Each list holds at
/// most [`decode::MAX_WARNINGS`] entries.
#[derive(Debug)]
pub struct Decoded<T> {
    pub value: T,
    /// Keys that `T` does not have. They were ignored.
    pub unknown_keys: Vec<UnknownKey>,
    /// Unquoted text that NFD does not take as written.
    pub ambiguous_scalars: Vec<AmbiguousScalar>,
    /// Keys of `T` that were given no value.
    pub blank_keys: Vec<FilePosition>,
    /// Keys that replace an earlier one in the same map.
    pub repeated_keys: Vec<FilePosition>,
}

/// A scalar as it is written, followed by the string that NFD makes of it if that differs. The
/// deserializer recognizes this type by its name.
#[derive(Debug, Deserialize)]
pub struct Spellings(pub Vec<String>);

impl Document {
    /// Decodes the document, taking unquoted text as it is written.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<Decoded<T>, Error> {
        decode::decode(&self.file, &self.root, None)
    }

    /// Decodes a config that a Go program may have read until now, and that must mean the same
    /// here. Unquoted booleans and numbers are respelled as Go does, in values and in the keys of
    /// maps. A key with no value is empty, and not at its default, if `is_list` holds for its path.
    pub fn decode_config<T: DeserializeOwned>(
        &self,
        is_list: impl Fn(&str) -> bool,
    ) -> Result<Decoded<T>, Error> {
        decode::decode(&self.file, &self.root, Some(&is_list))
    }

    /// One line for each key or value that a chart's JSON `schema` does not allow.
    pub fn mistakes_under(&self, schema: &serde_json::Value) -> Vec<String> {
        let mut check = SchemaCheck {
            file: &self.file,
            root: schema,
            mistakes: Vec::new(),
        };
        check.check(&self.root, schema, "");
        check.mistakes
    }

    /// The Kubernetes `kind`, if this is an object that has one.
    pub fn kind(&self) -> Option<&str> {
        match self.root.get("kind") {
            Some(YamlValue::Text { text, .. }) => Some(text),
            _ => self.kind.as_deref(),
        }
    }

    /// The Kubernetes `apiVersion`, if this is an object that has one.
    pub fn api_version(&self) -> Option<&str> {
        match self.root.get("apiVersion") {
            Some(YamlValue::Text { text, .. }) => Some(text),
            _ => None,
        }
    }

    /// Where the document starts. Displays as `FILE:LINE`.
    pub fn position(&self) -> FilePosition {
        FilePosition::new(&self.file, self.root.line, String::new())
    }

    /// Where the item with this `name` is, in the list at `path`.
    pub fn position_of_item(&self, path: &[&str], name: &str) -> Option<FilePosition> {
        let list = path
            .iter()
            .try_fold(&self.root, |map, key| map.child(key))?;
        let YamlValue::List(items) = &list.value else {
            return None;
        };
        let has_name = |item: &&YamlNode| matches!(item.get("name"), Some(YamlValue::Text { text, .. }) if **text == *name);
        let line = items.iter().find(has_name)?.line;
        Some(FilePosition::new(&self.file, line, String::new()))
    }

    fn items(&self) -> Option<Vec<Self>> {
        // The API server leaves `kind` out of the items of some typed lists.
        let kind = self.kind()?.strip_suffix("List")?;
        let item = |root: &YamlNode| Self {
            file: Arc::clone(&self.file),
            root: root.clone(),
            kind: (!kind.is_empty()).then(|| kind.to_owned()),
        };
        match self.root.get("items") {
            Some(YamlValue::List(items)) => Some(
                (items.iter().filter(|item| !item.is_null()))
                    .map(item)
                    .collect(),
            ),
            Some(YamlValue::Null) => Some(Vec::new()),
            _ => None,
        }
    }
}
