//! Reads YAML or JSON as people save it, and decodes it as Go's Kubernetes libraries do.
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
#[cfg(test)]
mod tests;
mod tree;

use std::{path::Path, sync::Arc};

use serde::{Deserialize, de::DeserializeOwned};

use self::tree::{Node, Value};
pub use self::{
    input::read_bytes,
    messages::{AmbiguousScalar, Error, Place, UnknownKey, likeness},
};

/// The largest file, in bytes: room for the NodeFeatures of some hundreds of nodes.
pub const MAX_BYTES: usize = 64 << 20;

/// The documents in the file at `path`, without the empty ones.
pub fn read(path: &Path) -> Result<Vec<Document>, Error> {
    parse(&path.to_string_lossy(), &read_bytes(path, MAX_BYTES)?)
}

/// The text of the file at `path`, which may be a pipe, if it has at most `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String, Error> {
    let bytes = read_bytes(path, limit)?;
    let text = input::to_text(&bytes).map_err(|flaw| flaw.in_file(&path.to_string_lossy().into()));
    Ok(text?.into_owned())
}

/// The documents in `bytes`, without the empty ones. Messages call the file `name`.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Document>, Error> {
    let file = Arc::from(name);
    if bytes.len() > MAX_BYTES {
        let limit = MAX_BYTES;
        return Err(Error::TooLarge { file, limit });
    }
    let roots = input::to_text(bytes)
        .and_then(|text| tree::build(&text))
        .map_err(|flaw| flaw.in_file(&file))?;
    let document = |root| Document {
        file: Arc::clone(&file),
        root,
        kind: None,
    };
    Ok(roots.into_iter().map(document).collect())
}

/// `documents`, with every Kubernetes list, such as a `List` or a `NodeFeatureList`, replaced by
/// its items.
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

/// Why some text is not YAML that can be used.
struct Flaw {
    line: usize,
    cause: String,
}

impl Flaw {
    fn in_file(self, file: &Arc<str>) -> Error {
        Error::Invalid {
            place: Place::new(file, self.line, String::new()),
            cause: self.cause,
        }
    }
}

/// One document of a file, or one item of a Kubernetes list.
#[derive(Clone, Debug)]
pub struct Document {
    file: Arc<str>,
    root: Node,
    /// The kind that the enclosing list implies.
    kind: Option<String>,
}

/// A value, and what in its document the user should look at. Each list holds at most
/// [`decode::MAX_REMARKS`] entries.
#[derive(Debug)]
pub struct Decoded<T> {
    pub value: T,
    /// Keys that `T` does not have. They were ignored.
    pub unknown_keys: Vec<UnknownKey>,
    /// Unquoted text that NFD does not take as written.
    pub readings: Vec<AmbiguousScalar>,
    /// Keys of `T` that were given no value.
    pub blank_keys: Vec<Place>,
    /// Keys that replace an earlier one in the same map.
    pub repeated_keys: Vec<Place>,
}

/// A scalar as it is written, and then as NFD spells it if that differs.
#[derive(Debug, Deserialize)]
pub struct Spellings(pub Vec<String>);

impl Document {
    pub fn decode<T: DeserializeOwned>(&self) -> Result<Decoded<T>, Error> {
        decode::decode(&self.file, &self.root, None)
    }

    /// For a file that a Go program may have read until now, and that must give what it gave there.
    /// Unquoted booleans and numbers are respelled as Go does, in values and in the keys of maps. A
    /// key with no value is empty, and not at its default, if `is_list` holds for its path.
    pub fn decode_config<T: DeserializeOwned>(
        &self,
        is_list: impl Fn(&str) -> bool,
    ) -> Result<Decoded<T>, Error> {
        decode::decode(&self.file, &self.root, Some(&is_list))
    }

    /// The Kubernetes `kind`, if this is an object that has one.
    pub fn kind(&self) -> Option<&str> {
        match self.root.get("kind") {
            Some(Value::Text { text, .. }) => Some(text),
            _ => self.kind.as_deref(),
        }
    }

    /// Where the document starts. Displays as `FILE:LINE`.
    pub fn place(&self) -> Place {
        Place::new(&self.file, self.root.line, String::new())
    }

    fn items(&self) -> Option<Vec<Self>> {
        // The API server leaves `kind` out of the items of some typed lists.
        let kind = self.kind()?.strip_suffix("List")?;
        let item = |root: &Node| Self {
            file: Arc::clone(&self.file),
            root: root.clone(),
            kind: (!kind.is_empty()).then(|| kind.to_owned()),
        };
        match self.root.get("items") {
            Some(Value::List(items)) => Some(
                (items.iter().filter(|item| !item.is_null()))
                    .map(item)
                    .collect(),
            ),
            Some(Value::Null) => Some(Vec::new()),
            _ => None,
        }
    }
}
