//! A serde deserializer over the YAML tree, which keeps track of its position in the file.

mod children;
mod failure;

use std::{borrow::Cow, cell::RefCell, iter, sync::Arc};

use serde::de::{
    DeserializeOwned, Deserializer, Error as _, IntoDeserializer as _, Visitor,
    value::{MapAccessDeserializer, SeqDeserializer},
};

use self::{
    children::{EntryAccess, ListAccess},
    failure::DecodeError,
};
use super::{
    AmbiguousScalar, Decoded, Error, FilePosition, UnknownKey,
    tree::{MapEntry, YamlNode, YamlValue},
};
use crate::gocompat::yaml_scalar;
use crate::text::shorten;

/// The most warnings of one kind that are kept for a document.
pub const MAX_WARNINGS: usize = 100;

/// Returns whether the key at a path is a list. It is given only when a config is decoded.
type IsList<'a> = &'a dyn Fn(&str) -> bool;
/// Returns the string that Go makes of an unquoted scalar, if that differs from what is written.
type Respell = fn(&str) -> Option<String>;

/// Decodes `root` as a `T`.
///
/// A key with no value gets its field's default, if there is one. Only serde knows which fields
/// have one, and it shows that a field has none by reporting it missing. So such keys are left out
/// at first, and each that is reported missing is put back for another attempt.
pub fn decode<T: DeserializeOwned>(
    file: &Arc<str>,
    root: &YamlNode,
    config: Option<IsList<'_>>,
) -> Result<Decoded<T>, Error> {
    let mut without_default = Vec::new();
    loop {
        let attempt = DecodeAttempt {
            file,
            config,
            without_default: &without_default,
            unknown_keys: CappedList::default(),
            ambiguous_scalars: CappedList::default(),
            blank_keys: CappedList::default(),
            repeated_keys: CappedList::default(),
        };
        let cursor = Cursor {
            node: root,
            parent: None,
            attempt: &attempt,
        };
        match T::deserialize(cursor) {
            Ok(value) => {
                return Ok(Decoded {
                    value,
                    unknown_keys: attempt.unknown_keys.0.into_inner(),
                    ambiguous_scalars: attempt.ambiguous_scalars.0.into_inner(),
                    blank_keys: attempt.blank_keys.0.into_inner(),
                    repeated_keys: attempt.repeated_keys.0.into_inner(),
                });
            }
            Err(failure) => match failure.missing_required_field() {
                Some(field) if !without_default.contains(&field) => without_default.push(field),
                _ => return Err(failure.into_error(&cursor)),
            },
        }
    }
}

/// Identifies a field: the names of all its struct's fields, which stand for the struct, and its
/// own.
type StructField = (&'static [&'static str], &'static str);

/// The settings of one attempt to decode a document, and the warnings that it collects.
struct DecodeAttempt<'a> {
    file: &'a Arc<str>,
    config: Option<IsList<'a>>,
    without_default: &'a [StructField],
    unknown_keys: CappedList<UnknownKey>,
    ambiguous_scalars: CappedList<AmbiguousScalar>,
    blank_keys: CappedList<FilePosition>,
    repeated_keys: CappedList<FilePosition>,
}

/// A list that drops what is added after [`MAX_WARNINGS`] entries.
struct CappedList<T>(RefCell<Vec<T>>);

impl<T> Default for CappedList<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T> CappedList<T> {
    fn add(&self, warning: impl FnOnce() -> T) {
        let mut warnings = self.0.borrow_mut();
        if warnings.len() < MAX_WARNINGS {
            warnings.push(warning());
        }
    }
}

/// A node, and the path to it from the root.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    node: &'a YamlNode,
    parent: Option<(&'a Cursor<'a>, PathStep<'a>)>,
    attempt: &'a DecodeAttempt<'a>,
}

/// One step of the path from the root to a node.
#[derive(Clone, Copy)]
enum PathStep<'a> {
    /// Into a struct, whose keys have been checked.
    Field(&'a str),
    /// Into a map.
    Key(&'a str),
    Index(usize),
}

impl<'a> Cursor<'a> {
    fn child(&'a self, step: PathStep<'a>, node: &'a YamlNode) -> Self {
        Self {
            node,
            parent: Some((self, step)),
            attempt: self.attempt,
        }
    }

    fn path(&self) -> String {
        match self.parent {
            None => String::new(),
            Some((parent, PathStep::Index(index))) => format!("{}[{index}]", parent.path()),
            Some((parent, PathStep::Field(key) | PathStep::Key(key))) => parent.path_to(key),
        }
    }

    fn path_to(&self, key: &str) -> String {
        // The longest name of a label has 317 bytes.
        let key = shorten(key, 320);
        match self.parent {
            None => key,
            Some(_) => format!("{}.{key}", self.path()),
        }
    }

    fn position(&self) -> FilePosition {
        FilePosition::new(self.attempt.file, self.node.line, self.path())
    }

    fn mismatch(&self, wanted: &str) -> DecodeError {
        let found = match &self.node.value {
            YamlValue::Null => "nothing".to_owned(),
            YamlValue::Text { text, .. } => format!("\"{}\"", shorten(text, 80)),
            YamlValue::List(_) => "a list".to_owned(),
            YamlValue::Map(_) => "a map".to_owned(),
        };
        DecodeError::custom(format!("expected {wanted}, found {found}"))
    }

    fn scalar<T: Default>(
        &self,
        wanted: &str,
        read: fn(&str) -> Option<T>,
    ) -> Result<T, DecodeError> {
        match &self.node.value {
            YamlValue::Null => Some(T::default()),
            YamlValue::Text { text, .. } => read(text),
            YamlValue::List(_) | YamlValue::Map(_) => None,
        }
        .ok_or_else(|| self.mismatch(wanted))
    }

    /// A scalar as it is written, and whether it is unquoted.
    fn text(&self) -> Result<(&'a str, bool), DecodeError> {
        match &self.node.value {
            YamlValue::Null => Ok(("", false)),
            YamlValue::Text { text, bare } => Ok((text, *bare)),
            YamlValue::List(_) | YamlValue::Map(_) => Err(self.mismatch("a string")),
        }
    }

    fn string(&self, respell: Respell) -> Result<Cow<'a, str>, DecodeError> {
        let (text, bare) = self.text()?;
        Ok(self.spell(text, bare, respell))
    }

    /// Returns the string that a scalar stands for: in a config the one that Go makes of it, and
    /// otherwise `text`. A warning is recorded if the two differ.
    fn spell(&self, text: &'a str, bare: bool, respell: Respell) -> Cow<'a, str> {
        let Some(by_nfd) = bare.then(|| respell(text)).flatten() else {
            return text.into();
        };
        let as_written = self.attempt.config.is_none();
        self.warn_ambiguous(text, &by_nfd, as_written);
        if as_written {
            text.into()
        } else {
            by_nfd.into()
        }
    }

    fn warn_ambiguous(&self, written: &str, by_nfd: &str, as_written: bool) {
        self.attempt.ambiguous_scalars.add(|| AmbiguousScalar {
            position: self.position(),
            written: written.to_owned(),
            by_nfd: by_nfd.to_owned(),
            as_written,
        });
    }

    fn entries(&self) -> Result<&'a [MapEntry], DecodeError> {
        match &self.node.value {
            YamlValue::Null => Ok(&[]),
            YamlValue::Map(entries) => Ok(entries),
            YamlValue::Text { .. } | YamlValue::List(_) => Err(self.mismatch("a map")),
        }
    }
}

/// Implements each of `$method` by calling `$target`.
macro_rules! forward {
    ($target:ident: $($method:ident($($argument:ty),*))+) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $argument,)* visitor: V) -> Result<V::Value, DecodeError> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Cursor<'_> {
    type Error = DecodeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.node.value {
            YamlValue::Null => visitor.visit_unit(),
            YamlValue::Text { .. } => {
                visitor.visit_str(&self.string(yaml_scalar::respelled_untyped)?)
            }
            YamlValue::List(_) => self.deserialize_seq(visitor),
            YamlValue::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_bool(self.scalar("true or false", yaml_scalar::boolean)?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        let integer = self.scalar("a whole number", yaml_scalar::integer)?;
        let visited = match (u64::try_from(integer), i64::try_from(integer)) {
            (Ok(integer), _) => visitor.visit_u64(integer),
            (_, Ok(integer)) => visitor.visit_i64(integer),
            _ => visitor.visit_i128(integer),
        };
        visited.map_err(|failure: DecodeError| {
            DecodeError::custom(format!("the number is out of range: {failure}"))
        })
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_f64(self.scalar("a number", yaml_scalar::number)?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_str(&self.string(yaml_scalar::respelled)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match self.node.value {
            YamlValue::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        // A type that reads a map by hand has no list of fields. A key that it skips is one that it
        // does not know.
        if let Some((_, PathStep::Key(_))) = self.parent {
            self.attempt.unknown_keys.add(|| UnknownKey {
                position: self.position(),
                nearest: None,
            });
        }
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        if name != "Spellings" {
            return visitor.visit_newtype_struct(self);
        }
        let (text, bare) = self.text()?;
        let by_nfd = bare.then(|| yaml_scalar::respelled(text)).flatten();
        if let Some(by_nfd) = &by_nfd {
            self.warn_ambiguous(text, by_nfd, true);
        }
        let spellings = iter::once(text.to_owned()).chain(by_nfd);
        visitor.visit_newtype_struct(SeqDeserializer::new(spellings))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        match &self.node.value {
            YamlValue::Null => visitor.visit_seq(ListAccess::new(&self, &[])),
            YamlValue::List(items) => visitor.visit_seq(ListAccess::new(&self, items)),
            YamlValue::Text { .. } | YamlValue::Map(_) => Err(self.mismatch("a list")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DecodeError> {
        visitor.visit_map(EntryAccess::of_map(&self, self.entries()?))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        let entries = EntryAccess::of_struct(&self, self.entries()?, fields);
        visitor
            .visit_map(entries)
            .map_err(|it| it.in_struct(fields))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DecodeError> {
        match &self.node.value {
            YamlValue::Map(entries) if entries.len() == 1 => visitor.visit_enum(
                MapAccessDeserializer::new(EntryAccess::of_map(&self, entries)),
            ),
            _ => visitor.visit_enum(self.text()?.0.into_deserializer()),
        }
    }

    forward!(deserialize_i64: deserialize_i8() deserialize_i16() deserialize_i32());
    forward!(deserialize_i64: deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64());
    forward!(deserialize_f64: deserialize_f32());
    forward!(deserialize_str: deserialize_char() deserialize_string() deserialize_identifier());
    forward!(deserialize_str: deserialize_bytes() deserialize_byte_buf());
    forward!(deserialize_seq: deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize));
    forward!(deserialize_any: deserialize_unit() deserialize_unit_struct(&'static str));
}
