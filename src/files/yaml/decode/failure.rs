//! The deserializer's error type, which words serde's errors for someone who writes YAML.

use std::fmt::Display;

use serde::de::{Error, Expected, Unexpected};

use super::{Cursor, FilePosition, StructField};
use crate::files::yaml;

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct DecodeError {
    cause: String,
    /// Where it happened. The innermost node that the error passes through sets this.
    position: Option<FilePosition>,
    /// The required field that is missing, if that is the cause.
    missing: Option<&'static str>,
    /// The fields of the innermost struct that the error passes through.
    fields: Option<&'static [&'static str]>,
}

impl DecodeError {
    pub(super) fn at(mut self, cursor: &Cursor<'_>) -> Self {
        self.position.get_or_insert_with(|| cursor.position());
        self
    }

    pub fn in_struct(mut self, fields: &'static [&'static str]) -> Self {
        self.fields.get_or_insert(fields);
        self
    }

    /// The required field whose absence caused the error, if one did.
    pub fn missing_required_field(&self) -> Option<StructField> {
        self.fields.zip(self.missing)
    }

    pub(super) fn into_error(self, root: &Cursor<'_>) -> yaml::Error {
        yaml::Error::Invalid {
            position: self.position.unwrap_or_else(|| root.position()),
            cause: self.cause,
        }
    }
}

impl Error for DecodeError {
    fn custom<T: Display>(cause: T) -> Self {
        Self {
            cause: cause.to_string(),
            position: None,
            missing: None,
            fields: None,
        }
    }

    fn invalid_type(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Unit => Unexpected::Other("nothing"),
            Unexpected::Seq => Unexpected::Other("a list"),
            Unexpected::Map => Unexpected::Other("a map"),
            other => other,
        };
        Self::custom(format!("expected {wanted}, found {found}"))
    }

    fn invalid_value(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        Self::invalid_type(found, wanted)
    }

    fn unknown_variant(found: &str, wanted: &'static [&'static str]) -> Self {
        let wanted = wanted.join(", ");
        Self::custom(format!("expected one of {wanted}, found \"{found}\""))
    }

    fn unknown_field(_: &str, wanted: &'static [&'static str]) -> Self {
        Self::custom(format!(
            "unknown key; the real ones are {}",
            wanted.join(", ")
        ))
    }

    fn missing_field(key: &'static str) -> Self {
        Self {
            missing: Some(key),
            ..Self::custom(format!("{key} is required"))
        }
    }
}
