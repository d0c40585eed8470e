//! From a config's text to its value, and to what its author should be told.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{
    Error, Loaded,
    keys::{Keys, without_indexes},
};
use crate::{
    files::yaml::{self, Decoded, Document, Place},
    text::escape,
};

/// Something in a file that is probably not what its author meant. A first load tolerates it, as
/// NFD does, and an edit that brings it in is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// Identifies the same mistake in two versions of a file: its kind, and the key's path or the
    /// problem's text. It holds no line number or list index, since edits move those.
    id: (MistakeKind, String),
    pub message: String,
    /// What to do, for a refusal, if `message` does not say it.
    advice: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum MistakeKind {
    UnknownKey,
    RepeatedKey,
    BlankKey,
    SecondDocument,
    BadValue,
}

impl Mistake {
    fn at(place: &Place, kind: MistakeKind, message: String) -> Self {
        Self {
            id: (kind, without_indexes(&place.path)),
            message,
            advice: None,
        }
    }

    /// A value that decodes and cannot be meant. `problem` names it, without a line number.
    pub fn in_value(file: &str, problem: &str) -> Self {
        Self {
            id: (MistakeKind::BadValue, problem.to_owned()),
            message: escape(&format!("{file}: {problem}")),
            advice: Some("correct or remove it"),
        }
    }

    /// The unknown keys, the repeated keys and any second document of a file.
    pub fn in_structure<T>(decoded: &Decoded<T>, documents: &[Document]) -> Vec<Self> {
        let unknown = decoded.unknown_keys.iter().map(|key| Self {
            advice: Some("correct or remove the key"),
            ..Self::at(&key.place, MistakeKind::UnknownKey, key.to_string())
        });
        let repeated = decoded.repeated_keys.iter().map(|place| {
            let message = format!("{place}: is written twice, and only this one counts; keep one");
            Self::at(place, MistakeKind::RepeatedKey, message)
        });
        let extra = documents.get(1).map(|second| {
            let place = second.place();
            let message =
                format!("{place}: only the first document is read; remove the --- above this line");
            Self::at(&place, MistakeKind::SecondDocument, message)
        });
        unknown.chain(repeated).chain(extra).collect()
    }

    /// Why an edit is refused: the first of `new` that `earlier` does not have as many times.
    pub fn first_new(new: &[Self], earlier: &[Self]) -> Option<String> {
        let mut tolerated = BTreeMap::<_, usize>::new();
        for mistake in earlier {
            *tolerated.entry(&mistake.id).or_default() += 1;
        }
        let mistake = new.iter().find(|mistake| {
            let left = tolerated.entry(&mistake.id).or_default();
            left.checked_sub(1).map(|fewer| *left = fewer).is_none()
        })?;
        Some(match mistake.advice {
            Some(advice) if !mistake.message.ends_with('?') => {
                format!("{}; {advice}", mistake.message)
            }
            _ => mistake.message.clone(),
        })
    }
}

type WithMistakes<T> = (Loaded<T>, Vec<Mistake>);

/// The config in `bytes`, or `None` if they have no document. Messages call the file `name`.
pub fn parse<T: DeserializeOwned + JsonSchema>(
    name: &str,
    bytes: &[u8],
) -> Result<Option<Loaded<T>>, Error> {
    Ok(parse_with_mistakes(name, bytes)?.map(|(loaded, _)| loaded))
}

/// As [`parse`]. Each mistake is among the warnings too.
pub(super) fn parse_with_mistakes<T: DeserializeOwned + JsonSchema>(
    name: &str,
    bytes: &[u8],
) -> Result<Option<WithMistakes<T>>, Error> {
    let documents = yaml::parse(name, bytes)?;
    let Some(document) = documents.first() else {
        return Ok(None);
    };
    let keys = Keys::of::<T>();
    let mut decoded = document.decode_config::<T>(|path| keys.has_default_items(path))?;
    let unknown_keys = decoded.unknown_keys.into_iter();
    decoded.unknown_keys = unknown_keys.map(|key| keys.improve(key)).collect();

    let mut mistakes = Mistake::in_structure(&decoded, &documents);
    mistakes.extend(decoded.blank_keys.iter().filter_map(|place| {
        let effect = if keys.has_default_items(&place.path) {
            "is an empty list, as in NFD; write [] to say so, or remove the key to get the default"
        } else if keys.is_scalar(&place.path) {
            "has its default; write a value, or remove the key"
        } else {
            return None;
        };
        let message = format!("{place}: has no value, so it {effect}");
        Some(Mistake::at(place, MistakeKind::BlankKey, message))
    }));
    let messages = mistakes.iter().map(|mistake| mistake.message.clone());
    let readings = decoded.readings.iter().map(ToString::to_string);
    let loaded = Loaded {
        warnings: messages.chain(readings).collect(),
        value: decoded.value,
    };
    Ok(Some((loaded, mistakes)))
}
