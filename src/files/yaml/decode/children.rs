//! Hands serde the items of a list, and the entries of a map or a struct.

use std::{borrow::Cow, iter::Enumerate, slice};

use serde::de::{DeserializeSeed, Error as _, IntoDeserializer as _, MapAccess, SeqAccess};

use super::{Cursor, DecodeError, MapEntry, PathStep, UnknownKey, YamlNode};
use crate::files::yaml::messages::nearest;
use crate::gocompat::yaml_scalar;

/// serde's access to the items of a list.
pub(super) struct ListAccess<'a> {
    list: &'a Cursor<'a>,
    rest: Enumerate<slice::Iter<'a, YamlNode>>,
}

impl<'a> ListAccess<'a> {
    pub fn new(list: &'a Cursor<'a>, items: &'a [YamlNode]) -> Self {
        let rest = items.iter().enumerate();
        Self { list, rest }
    }
}

impl<'de> SeqAccess<'de> for ListAccess<'_> {
    type Error = DecodeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DecodeError> {
        let Some((index, node)) = self.rest.next() else {
            return Ok(None);
        };
        let item = self.list.child(PathStep::Index(index), node);
        seed.deserialize(item).map(Some).map_err(|it| it.at(&item))
    }
}

/// serde's access to the entries of a map or a struct.
pub(super) struct EntryAccess<'a> {
    /// Each key as serde is to see it, with its value.
    rest: std::vec::IntoIter<(Cow<'a, str>, Cursor<'a>)>,
    value: Option<Cursor<'a>>,
}

impl<'a> EntryAccess<'a> {
    fn new(entries: Vec<(Cow<'a, str>, Cursor<'a>)>) -> Self {
        Self {
            rest: entries.into_iter(),
            value: None,
        }
    }

    pub fn of_map(map: &'a Cursor<'a>, entries: &'a [MapEntry]) -> Self {
        let pair = |entry: &'a MapEntry| {
            let value = map.child(PathStep::Key(&entry.key), &entry.node);
            warn_if_repeated(entry, &value);
            (
                value.spell(&entry.key, entry.bare, yaml_scalar::respelled),
                value,
            )
        };
        Self::new(entries.iter().map(pair).collect())
    }

    /// The entries of a struct. Keys are matched to `fields` in any case, and a key without a value
    /// is left out, so that it gets its default.
    pub fn of_struct(
        map: &'a Cursor<'a>,
        entries: &'a [MapEntry],
        fields: &'static [&'static str],
    ) -> Self {
        // Of several spellings of one key, Go takes the one that sorts last.
        let winners: Vec<Option<&str>> = (fields.iter())
            .map(|field| {
                let keys = entries.iter().map(|entry| &*entry.key);
                keys.filter(|key| key.eq_ignore_ascii_case(field)).max()
            })
            .collect();
        let may_have_default = |index: usize| {
            !map.attempt
                .without_default
                .contains(&(fields, fields[index]))
        };
        let mut kept = Vec::with_capacity(entries.len());
        for entry @ MapEntry { key, node, .. } in entries {
            let value = map.child(PathStep::Field(key), node);
            warn_if_repeated(entry, &value);
            match winners.iter().position(|winner| *winner == Some(key)) {
                Some(index) if node.is_null() && may_have_default(index) => {
                    map.attempt.blank_keys.add(|| value.position());
                    if (map.attempt.config).is_some_and(|is_list| is_list(&value.path())) {
                        kept.push((fields[index].into(), value));
                    }
                }
                Some(index) => kept.push((fields[index].into(), value)),
                // The Rust type of a Kubernetes object often has no field for these two keys, so
                // they are not reported as unknown.
                None if fields.contains(&"metadata") && matches!(&**key, "apiVersion" | "kind") => {
                }
                None => {
                    map.attempt.unknown_keys.add(|| UnknownKey {
                        position: value.position(),
                        nearest: nearest(key, fields.iter().copied())
                            .map(|field| map.path_to(field)),
                    });
                    // An unknown key is passed on, so that the type can refuse it. A second
                    // spelling of a known key is not, since serde would call that a duplicate.
                    if !fields.contains(&&**key) {
                        kept.push((Cow::Borrowed(&**key), value));
                    }
                }
            }
        }
        Self::new(kept)
    }
}

fn warn_if_repeated(entry: &MapEntry, value: &Cursor<'_>) {
    if entry.is_repeated {
        value.attempt.repeated_keys.add(|| value.position());
    }
}

impl<'de> MapAccess<'de> for EntryAccess<'_> {
    type Error = DecodeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DecodeError> {
        let Some((key, value)) = self.rest.next() else {
            return Ok(None);
        };
        self.value = Some(value);
        (seed.deserialize(key.into_deserializer()).map(Some))
            .map_err(|it: DecodeError| it.at(&value))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, DecodeError> {
        let value = (self.value.take()).ok_or_else(|| DecodeError::custom("a value has no key"))?;
        seed.deserialize(value).map_err(|it| it.at(&value))
    }
}
