//! A serde deserializer over a tree, which knows where in the file it is.

mod children;
mod failure;

use std::{borrow::Cow, cell::RefCell, iter, sync::Arc};

use serde::de::{
    DeserializeOwned, Deserializer, Error as _, IntoDeserializer as _, Visitor,
    value::{MapAccessDeserializer, SeqDeserializer},
};

use self::{
    children::{Entries, Items},
    failure::Failure,
};
use super::{
    AmbiguousScalar, Decoded, Error, Place, UnknownKey,
    tree::{Entry, Node, Value},
};
use crate::gocompat::yaml_scalar;
use crate::text::shorten;

/// The most remarks of one kind that are kept for a document.
pub const MAX_REMARKS: usize = 100;

/// Tells by its path whether a key is a list. Only a config is decoded with one.
type IsList<'a> = &'a dyn Fn(&str) -> bool;
/// How Go spells an unquoted scalar, if not as it is written.
type Respell = fn(&str) -> Option<String>;

/// Only serde knows which fields have a default, and it tells by missing one that has none. So
/// fields without a value are left out at first, and each that is missed costs another attempt.
pub fn decode<T: DeserializeOwned>(
    file: &Arc<str>,
    root: &Node,
    config: Option<IsList<'_>>,
) -> Result<Decoded<T>, Error> {
    let mut without_default = Vec::new();
    loop {
        let attempt = Attempt {
            file,
            config,
            without_default: &without_default,
            unknown_keys: Capped::default(),
            readings: Capped::default(),
            blank_keys: Capped::default(),
            repeated_keys: Capped::default(),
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
                    readings: attempt.readings.0.into_inner(),
                    blank_keys: attempt.blank_keys.0.into_inner(),
                    repeated_keys: attempt.repeated_keys.0.into_inner(),
                });
            }
            Err(failure) => match failure.missed() {
                Some(field) if !without_default.contains(&field) => without_default.push(field),
                _ => return Err(failure.into_error(&cursor)),
            },
        }
    }
}

/// A field's name, with the names of all its struct's fields to tell the struct by.
type Field = (&'static [&'static str], &'static str);

struct Attempt<'a> {
    file: &'a Arc<str>,
    config: Option<IsList<'a>>,
    without_default: &'a [Field],
    unknown_keys: Capped<UnknownKey>,
    readings: Capped<AmbiguousScalar>,
    blank_keys: Capped<Place>,
    repeated_keys: Capped<Place>,
}

struct Capped<T>(RefCell<Vec<T>>);

impl<T> Default for Capped<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T> Capped<T> {
    fn add(&self, remark: impl FnOnce() -> T) {
        let mut remarks = self.0.borrow_mut();
        if remarks.len() < MAX_REMARKS {
            remarks.push(remark());
        }
    }
}

/// A node, and the way to it from the root.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    node: &'a Node,
    parent: Option<(&'a Cursor<'a>, Step<'a>)>,
    attempt: &'a Attempt<'a>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    /// Into a struct, whose keys have been checked.
    Field(&'a str),
    /// Into a map.
    Key(&'a str),
    Index(usize),
}

impl<'a> Cursor<'a> {
    fn child(&'a self, step: Step<'a>, node: &'a Node) -> Self {
        Self {
            node,
            parent: Some((self, step)),
            attempt: self.attempt,
        }
    }

    fn path(&self) -> String {
        match self.parent {
            None => String::new(),
            Some((parent, Step::Index(index))) => format!("{}[{index}]", parent.path()),
            Some((parent, Step::Field(key) | Step::Key(key))) => parent.path_to(key),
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

    fn place(&self) -> Place {
        Place::new(self.attempt.file, self.node.line, self.path())
    }

    fn mismatch(&self, wanted: &str) -> Failure {
        let found = match &self.node.value {
            Value::Null => "nothing".to_owned(),
            Value::Text { text, .. } => format!("\"{}\"", shorten(text, 80)),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a map".to_owned(),
        };
        Failure::custom(format!("expected {wanted}, found {found}"))
    }

    fn scalar<T: Default>(&self, wanted: &str, read: fn(&str) -> Option<T>) -> Result<T, Failure> {
        match &self.node.value {
            Value::Null => Some(T::default()),
            Value::Text { text, .. } => read(text),
            Value::List(_) | Value::Map(_) => None,
        }
        .ok_or_else(|| self.mismatch(wanted))
    }

    /// A scalar as it is written, and whether it is unquoted.
    fn text(&self) -> Result<(&'a str, bool), Failure> {
        match &self.node.value {
            Value::Null => Ok(("", false)),
            Value::Text { text, bare } => Ok((text, *bare)),
            Value::List(_) | Value::Map(_) => Err(self.mismatch("a string")),
        }
    }

    fn string(&self, respell: Respell) -> Result<Cow<'a, str>, Failure> {
        let (text, bare) = self.text()?;
        Ok(self.spell(text, bare, respell))
    }

    fn spell(&self, text: &'a str, bare: bool, respell: Respell) -> Cow<'a, str> {
        let Some(by_nfd) = bare.then(|| respell(text)).flatten() else {
            return text.into();
        };
        let as_written = self.attempt.config.is_none();
        self.note_reading(text, &by_nfd, as_written);
        if as_written {
            text.into()
        } else {
            by_nfd.into()
        }
    }

    fn note_reading(&self, written: &str, by_nfd: &str, as_written: bool) {
        self.attempt.readings.add(|| AmbiguousScalar {
            place: self.place(),
            written: written.to_owned(),
            by_nfd: by_nfd.to_owned(),
            as_written,
        });
    }

    fn entries(&self) -> Result<&'a [Entry], Failure> {
        match &self.node.value {
            Value::Null => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            Value::Text { .. } | Value::List(_) => Err(self.mismatch("a map")),
        }
    }
}

/// Implements each of `$method` by calling `$target`.
macro_rules! forward {
    ($target:ident: $($method:ident($($argument:ty),*))+) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $argument,)* visitor: V) -> Result<V::Value, Failure> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Cursor<'_> {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Text { .. } => visitor.visit_str(&self.string(yaml_scalar::respelled_untyped)?),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_bool(self.scalar("true or false", yaml_scalar::boolean)?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        let integer = self.scalar("a whole number", yaml_scalar::integer)?;
        let visited = match (u64::try_from(integer), i64::try_from(integer)) {
            (Ok(integer), _) => visitor.visit_u64(integer),
            (_, Ok(integer)) => visitor.visit_i64(integer),
            _ => visitor.visit_i128(integer),
        };
        visited.map_err(|failure: Failure| {
            Failure::custom(format!("the number is out of range: {failure}"))
        })
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_f64(self.scalar("a number", yaml_scalar::number)?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_str(&self.string(yaml_scalar::respelled)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.node.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        // A type that reads a map by hand shows which keys it does not know only by skipping them.
        if let Some((_, Step::Key(_))) = self.parent {
            self.attempt.unknown_keys.add(|| UnknownKey {
                place: self.place(),
                nearest: None,
            });
        }
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Failure> {
        if name != "Spellings" {
            return visitor.visit_newtype_struct(self);
        }
        let (text, bare) = self.text()?;
        let by_nfd = bare.then(|| yaml_scalar::respelled(text)).flatten();
        if let Some(by_nfd) = &by_nfd {
            self.note_reading(text, by_nfd, true);
        }
        let spellings = iter::once(text.to_owned()).chain(by_nfd);
        visitor.visit_newtype_struct(SeqDeserializer::new(spellings))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match &self.node.value {
            Value::Null => visitor.visit_seq(Items::new(&self, &[])),
            Value::List(items) => visitor.visit_seq(Items::new(&self, items)),
            Value::Text { .. } | Value::Map(_) => Err(self.mismatch("a list")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        visitor.visit_map(Entries::of_map(&self, self.entries()?))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        let entries = Entries::of_struct(&self, self.entries()?, fields);
        visitor.visit_map(entries).map_err(|it| it.within(fields))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        match &self.node.value {
            Value::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::of_map(&self, entries)))
            }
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
