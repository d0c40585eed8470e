//! Decides whether a config file, as it is now, replaces the last good config. Pure.

use std::{
    path::{self, Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    ConfigFile, ConfigSource, Error, Loaded,
    parse::{Mistake, parse_with_mistakes},
};
use crate::text::escape;

/// The config in force.
#[derive(Debug, PartialEq, Eq)]
pub struct LiveConfig<T> {
    /// The last good value. It is the same `Arc` for as long as it is equal.
    pub value: Arc<T>,
    /// The warnings of the file that `value` came from.
    pub warnings: Vec<String>,
    /// Why the file as it is now is not in force.
    pub error: Option<String>,
    /// The text that `value` came from, to store for [`super::load_or_last_good`]. `None` if it came
    /// from no regular file.
    pub last_good: Option<LastGood>,
}

impl<T> Clone for LiveConfig<T> {
    fn clone(&self) -> Self {
        Self {
            value: Arc::clone(&self.value),
            warnings: self.warnings.clone(),
            error: self.error.clone(),
            last_good: self.last_good.clone(),
        }
    }
}

impl<T> From<Loaded<T>> for LiveConfig<T> {
    fn from(loaded: Loaded<T>) -> Self {
        Self {
            value: Arc::new(loaded.value),
            warnings: loaded.warnings,
            error: None,
            last_good: None,
        }
    }
}

/// The text of the last good config, which callers store across restarts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastGood {
    /// The file's absolute path.
    path: String,
    text: Arc<str>,
}

impl LastGood {
    pub fn new(path: &Path, text: &str) -> Self {
        Self {
            path: absolute(path),
            text: text.into(),
        }
    }

    /// Whether the text is from the file at `path`.
    pub fn is_from(&self, path: &Path) -> bool {
        self.path == absolute(path)
    }

    /// Whether the text is from some file in `folder`.
    pub fn is_from_folder(&self, folder: &Path) -> bool {
        Path::new(&self.path).starts_with(absolute(folder))
    }

    /// Parses the stored text. Returns `None` if this release cannot read it.
    pub fn restore<T: ConfigFile>(&self) -> Option<LiveConfig<T>> {
        let version = ConfigRevision::parse(Path::new(&self.path), &self.text).ok()?;
        Some(version.into_live(Some(self.clone())))
    }
}

fn absolute(path: &Path) -> String {
    let path = path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let normalized: PathBuf = path.components().collect();
    normalized.to_string_lossy().into_owned()
}

/// One version of a config file.
struct ConfigRevision<T> {
    loaded: Loaded<T>,
    mistakes: Vec<Mistake>,
    has_document: bool,
}

impl<T: ConfigFile> ConfigRevision<T> {
    fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let name = path.to_string_lossy();
        let parsed = parse_with_mistakes::<T>(&name, text.as_bytes())?;
        let has_document = parsed.is_some();
        let (loaded, mut mistakes) = parsed.unwrap_or_default();
        let in_values = loaded.value.mistakes();
        mistakes.extend(in_values.iter().map(|it| Mistake::in_value(&name, it)));
        Ok(Self {
            loaded,
            mistakes,
            has_document,
        })
    }

    fn into_live(self, last_good: Option<LastGood>) -> LiveConfig<T> {
        LiveConfig {
            last_good,
            ..self.loaded.into()
        }
    }
}

/// Returns the config that is in force now that `source` has been read as `text`. A bad file is an
/// error only if `last_good` is not an earlier version of it.
pub(super) fn apply<T: ConfigFile>(
    source: &ConfigSource,
    text: Result<String, Error>,
    last_good: Option<&LastGood>,
) -> Result<LiveConfig<T>, Error> {
    let path = &source.path;
    let earlier = (last_good.filter(|it| it.is_from(path)))
        .and_then(|it| Some((it, ConfigRevision::<T>::parse(path, &it.text).ok()?)));
    let new = text.and_then(|text| Ok((ConfigRevision::<T>::parse(path, &text)?, text)));
    let may_be_missing = |error: &Error| error.is_missing() && !source.required;
    let accept = |new: ConfigRevision<T>, text| Ok(new.into_live(Some(LastGood::new(path, text))));

    let Some((last_good, earlier)) = earlier else {
        return match new {
            Ok((new, text)) => accept(new, &text),
            Err(error) if may_be_missing(&error) => Ok(Loaded::default().into()),
            Err(error) => Err(error),
        };
    };
    let file = escape(&path.to_string_lossy());
    let error = match new {
        Ok((new, text)) => {
            let differs = new.loaded.value != earlier.loaded.value;
            if differs && !new.has_document {
                format!("{file}: the file is empty; to get the defaults, write {{}} in it")
            } else if differs && is_truncated(&text, &last_good.text) {
                format!("{file}: {TRUNCATED}")
            } else if let Some(mistake) = Mistake::first_new(&new.mistakes, &earlier.mistakes) {
                mistake
            } else {
                return accept(new, &text);
            }
        }
        Err(error) if may_be_missing(&error) && earlier.loaded.value == T::default() => {
            return Ok(Loaded::default().into());
        }
        Err(error) if error.is_missing() => {
            format!("{file}: the file is gone; put it back, with {{}} in it to get the defaults")
        }
        Err(error) => error.to_string(),
    };
    Ok(LiveConfig {
        error: Some(error),
        ..earlier.into_live(Some(last_good.clone()))
    })
}

/// The message for a file for which [`is_truncated`] holds.
pub const TRUNCATED: &str = "the file is the last good one, cut off in the middle of a line; if it \
                             is complete, end it with a line break";

/// Whether `new` is the start of `old`, and ends in the middle of a line. Two cases count as edits
/// instead: whole lines missing from the end, and a shorter value on a last line that never had a
/// line break.
pub fn is_truncated(new: &str, old: &str) -> bool {
    let is_inside_line = !new.is_empty() && !new.ends_with('\n');
    let rest = old.strip_prefix(new).filter(|_| is_inside_line);
    let rest_of_line = rest.and_then(|rest| rest.split_once('\n'));
    rest_of_line.is_some_and(|(rest, _)| !rest.trim().is_empty())
}
