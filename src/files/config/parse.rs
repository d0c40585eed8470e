//! Parses a config's text into its value, and warnings for its author.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{
    Error, Loaded,
    keys::{SchemaKeys, without_indexes},
};
use crate::{
    files::yaml::{self, Decoded, Document, FilePosition},
    text::escape,
};

/// Something in a file that is probably not what its author meant. A first load tolerates it, as
/// NFD does, and an edit that adds it is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// Identifies the same mistake in two versions of a file: its kind, and the key's path or the
    /// problem's text. It holds no line number or list index, since edits move those.
    id: (MistakeKind, String),
    pub message: String,
    /// How to fix it, if `message` does not say. It is shown only when an edit is refused.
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
    fn at(position: &FilePosition, kind: MistakeKind, message: String) -> Self {
        Self {
            id: (kind, without_indexes(&position.path)),
            message,
            advice: None,
        }
    }

    /// A value that decodes but is surely wrong. `problem` describes it, without a line number.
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
            ..Self::at(&key.position, MistakeKind::UnknownKey, key.to_string())
        });
        let repeated = decoded.repeated_keys.iter().map(|position| {
            let message =
                format!("{position}: is written twice, and only this one counts; keep one");
            Self::at(position, MistakeKind::RepeatedKey, message)
        });
        let extra = documents.get(1).map(|second| {
            let position = second.position();
            let message = format!(
                "{position}: only the first document is read; remove the --- above this line"
            );
            Self::at(&position, MistakeKind::SecondDocument, message)
        });
        unknown.chain(repeated).chain(extra).collect()
    }

    /// Returns why an edit is refused: the first mistake that occurs more often in `new` than in
    /// `earlier`.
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

/// Parses the config in `bytes`, or returns `None` if they hold no document. `name` is the file's
/// name in messages.
pub fn parse<T: DeserializeOwned + JsonSchema>(
    name: &str,
    bytes: &[u8],
) -> Result<Option<Loaded<T>>, Error> {
    Ok(parse_with_mistakes(name, bytes)?.map(|(loaded, _)| loaded))
}

/// As [`parse`], but also returns the mistakes. Each is among the warnings too.
pub(super) fn parse_with_mistakes<T: DeserializeOwned + JsonSchema>(
    name: &str,
    bytes: &[u8],
) -> Result<Option<WithMistakes<T>>, Error> {
    let documents = yaml::parse(name, bytes)?;
    let Some(document) = documents.first() else {
        return Ok(None);
    };
    let keys = SchemaKeys::of::<T>();
    let mut decoded = document.decode_config::<T>(|path| keys.has_default_items(path))?;
    let unknown_keys = decoded.unknown_keys.into_iter();
    decoded.unknown_keys = unknown_keys
        .map(|key| keys.add_best_suggestion(key))
        .collect();

    let mut mistakes = Mistake::in_structure(&decoded, &documents);
    mistakes.extend(decoded.blank_keys.iter().filter_map(|position| {
        let effect = if keys.has_default_items(&position.path) {
            "is an empty list, as in NFD; write [] to say so, or remove the key to get the default"
        } else if keys.is_scalar(&position.path) {
            "has its default; write a value, or remove the key"
        } else {
            return None;
        };
        let message = format!("{position}: has no value, so it {effect}");
        Some(Mistake::at(position, MistakeKind::BlankKey, message))
    }));
    let messages = mistakes.iter().map(|mistake| mistake.message.clone());
    let ambiguous = decoded.ambiguous_scalars.iter().map(ToString::to_string);
    let loaded = Loaded {
        warnings: messages.chain(ambiguous).collect(),
        value: decoded.value,
    };
    Ok(Some((loaded, mistakes)))
}
