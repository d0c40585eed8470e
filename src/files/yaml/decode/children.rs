//! Hands serde the items of a list, and the entries of a map or a struct.

use std::{borrow::Cow, iter::Enumerate, slice};

use serde::de::{DeserializeSeed, Error as _, IntoDeserializer as _, MapAccess, SeqAccess};

use super::{Cursor, Entry, Failure, Node, Step, UnknownKey};
use crate::files::yaml::likeness;
use crate::gocompat::yaml_scalar;

pub(super) struct Items<'a> {
    list: &'a Cursor<'a>,
    rest: Enumerate<slice::Iter<'a, Node>>,
}

impl<'a> Items<'a> {
    pub fn new(list: &'a Cursor<'a>, items: &'a [Node]) -> Self {
        let rest = items.iter().enumerate();
        Self { list, rest }
    }
}

impl<'de> SeqAccess<'de> for Items<'_> {
    type Error = Failure;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Failure> {
        let Some((index, node)) = self.rest.next() else {
            return Ok(None);
        };
        let item = self.list.child(Step::Index(index), node);
        seed.deserialize(item).map(Some).map_err(|it| it.at(&item))
    }
}

pub(super) struct Entries<'a> {
    /// Each key as serde is to see it, with its value.
    rest: std::vec::IntoIter<(Cow<'a, str>, Cursor<'a>)>,
    value: Option<Cursor<'a>>,
}

impl<'a> Entries<'a> {
    fn new(entries: Vec<(Cow<'a, str>, Cursor<'a>)>) -> Self {
        Self {
            rest: entries.into_iter(),
            value: None,
        }
    }

    pub fn of_map(map: &'a Cursor<'a>, entries: &'a [Entry]) -> Self {
        let pair = |entry: &'a Entry| {
            let value = map.child(Step::Key(&entry.key), &entry.node);
            note_if_repeated(entry, &value);
            (
                value.spell(&entry.key, entry.bare, yaml_scalar::respelled),
                value,
            )
        };
        Self::new(entries.iter().map(pair).collect())
    }

    /// Keys are respelled as `fields` has them, and those without a value are left to their default.
    pub fn of_struct(
        map: &'a Cursor<'a>,
        entries: &'a [Entry],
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
        for entry @ Entry { key, node, .. } in entries {
            let value = map.child(Step::Field(key), node);
            note_if_repeated(entry, &value);
            match winners.iter().position(|winner| *winner == Some(key)) {
                Some(index) if node.is_null() && may_have_default(index) => {
                    map.attempt.blank_keys.add(|| value.place());
                    if (map.attempt.config).is_some_and(|is_list| is_list(&value.path())) {
                        kept.push((fields[index].into(), value));
                    }
                }
                Some(index) => kept.push((fields[index].into(), value)),
                // Types of Kubernetes objects imply these two, and often have no field for them.
                None if fields.contains(&"metadata") && matches!(&**key, "apiVersion" | "kind") => {
                }
                None => {
                    map.attempt.unknown_keys.add(|| UnknownKey {
                        place: value.place(),
                        nearest: nearest(key, fields).map(|field| map.path_to(field)),
                    });
                    // A type may refuse unknown keys, but must not meet one of its own twice.
                    if !fields.contains(&&**key) {
                        kept.push((Cow::Borrowed(&**key), value));
                    }
                }
            }
        }
        Self::new(kept)
    }
}

fn note_if_repeated(entry: &Entry, value: &Cursor<'_>) {
    if entry.is_repeated {
        value.attempt.repeated_keys.add(|| value.place());
    }
}

fn nearest<'a>(key: &str, fields: &[&'a str]) -> Option<&'a str> {
    let scored = fields.iter().rev().map(|&it| (likeness(key, it), it));
    Some(scored.max_by(|a, b| a.0.total_cmp(&b.0))?.1)
}

impl<'de> MapAccess<'de> for Entries<'_> {
    type Error = Failure;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Failure> {
        let Some((key, value)) = self.rest.next() else {
            return Ok(None);
        };
        self.value = Some(value);
        (seed.deserialize(key.into_deserializer()).map(Some)).map_err(|it: Failure| it.at(&value))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Failure> {
        let value = (self.value.take()).ok_or_else(|| Failure::custom("a value has no key"))?;
        seed.deserialize(value).map_err(|it| it.at(&value))
    }
}
