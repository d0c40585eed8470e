//! Loads a config file into a type, and keeps it current.

mod edit;
mod follow;
mod keys;
mod parse;
#[cfg(test)]
mod tests;

use std::{
    borrow::Cow,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};

pub use self::{
    edit::{LastGood, LiveConfig, TRUNCATED, is_truncated},
    follow::follow,
    parse::{Mistake, parse},
};
pub use super::yaml::Error;
use super::{watch::FileWriter, yaml};

/// The largest config file, in bytes. A ConfigMap holds a quarter of this.
pub const MAX_BYTES: usize = 4 << 20;
/// How long new contents must stay unchanged before they are applied, since a script may write them
/// in several steps.
const SETTLE: Duration = Duration::from_millis(200);
/// How long a file must stay empty or missing before that counts, since saving it can pass through
/// both states.
const SETTLE_EMPTY: Duration = Duration::from_secs(2);

/// The type of a config that is reloaded when its file changes.
pub trait ConfigFile:
    DeserializeOwned + Default + JsonSchema + PartialEq + Send + Sync + 'static
{
    /// Describes each value that decodes but is surely a mistake, such as a misspelt name in a
    /// list. An edit that adds one is refused. These are not added to the warnings.
    fn mistakes(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Where a config comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigSource {
    pub path: PathBuf,
    /// Whether a missing file is an error, as it is for a path that the user named.
    pub required: bool,
}

impl ConfigSource {
    /// The file that the user named, or else `default` if it is there.
    pub fn new(named: Option<PathBuf>, default: &str) -> Self {
        Self {
            required: named.is_some(),
            path: named.unwrap_or_else(|| default.into()),
        }
    }
}

/// A config, and the warnings about its file, each of one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Loaded<T> {
    pub value: T,
    pub warnings: Vec<String>,
}

/// Reads the config once. An empty file, or a missing one that is not required, gives the default.
/// Blocks for up to two seconds on a file that has only just been truncated.
pub fn load<T: DeserializeOwned + Default + JsonSchema>(
    source: &ConfigSource,
) -> Result<Loaded<T>, Error> {
    wait_for_rewrite(&source.path);
    match yaml::read_bytes(&source.path, MAX_BYTES) {
        Err(error) if error.is_missing() && !source.required => Ok(Loaded::default()),
        bytes => Ok(parse(&source.path.to_string_lossy(), &bytes?)?.unwrap_or_default()),
    }
}

/// Loads the config at startup. `stored` is the [`LiveConfig::last_good`] of an earlier run, and
/// counts only if it is from the same path. The file is then checked as an edit of it: if the file
/// is refused, `stored` stays in force and [`LiveConfig::error`] says why. Otherwise this is the
/// same as [`load`].
pub fn load_or_last_good<T: ConfigFile>(
    source: &ConfigSource,
    stored: Option<&LastGood>,
) -> Result<LiveConfig<T>, Error> {
    wait_for_rewrite(&source.path);
    // A file that is still being written is incomplete. `follow` reads it once it is closed.
    let earlier =
        stored.filter(|it| it.is_from(&source.path) && FileWriter::of(&source.path).is_some());
    if let Some(live) = earlier.and_then(LastGood::restore) {
        return Ok(live);
    }
    let mut live = edit::apply(source, yaml::read_text(&source.path, MAX_BYTES), stored)?;
    // The path of a pipe, such as /dev/fd/63, stands for another file in each run.
    if live.error.is_none() && is_special(&source.path) {
        live.last_good = None;
    }
    Ok(live)
}

/// Whether `path` is something other than a regular file, such as a pipe.
fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file())
}

/// If the file has only just been truncated, blocks until it has been filled again and stopped
/// changing, for at most [`SETTLE_EMPTY`].
fn wait_for_rewrite(path: &Path) {
    let is_changing = |was_empty: bool| {
        path.metadata().is_ok_and(|file| {
            let age = file.modified().ok().and_then(|at| at.elapsed().ok());
            let settle = match file.len() {
                0 => SETTLE_EMPTY,
                _ if was_empty => SETTLE,
                _ => Duration::ZERO,
            };
            file.is_file() && age.is_some_and(|age| age < settle)
        })
    };
    for round in 0..SETTLE_EMPTY.as_millis() / SETTLE.as_millis() {
        if !is_changing(round > 0) {
            return;
        }
        thread::sleep(SETTLE);
    }
}

/// The type of a key that NFD has and that has no effect here. It accepts any value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ignored;

impl<'de> Deserialize<'de> for Ignored {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        IgnoredAny::deserialize(deserializer).map(|_| Self)
    }
}

impl JsonSchema for Ignored {
    fn schema_name() -> Cow<'static, str> {
        "Ignored".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        true.into()
    }
}
