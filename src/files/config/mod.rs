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
use super::{watch::Writer, yaml};

/// The largest config file, in bytes. A ConfigMap holds a quarter of this.
pub const MAX_BYTES: usize = 4 << 20;
/// How long new contents must stay to be believed: a script may write them in several goes.
const SETTLE: Duration = Duration::from_millis(200);
/// How long a file must stay empty or missing to be believed: a save passes through both.
const SETTLE_EMPTY: Duration = Duration::from_secs(2);

/// The type of a config that is followed while it is edited.
pub trait ConfigFile:
    DeserializeOwned + Default + JsonSchema + PartialEq + Send + Sync + 'static
{
    /// Values that decode and cannot be meant, such as a misspelt name in a list, a line each. An
    /// edit that brings one in is refused. They are not added to the warnings.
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

/// A config, and what the user should be told about its file, a line each.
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

/// The config to start on. `stored` is the [`LiveConfig::last_good`] of an earlier run, and counts only if
/// it is from the same path. The file is then judged as an edit of it: if the file is refused,
/// `stored` is in force and [`LiveConfig::error`] says why. Otherwise this is as [`load`].
pub fn load_or_last_good<T: ConfigFile>(
    source: &ConfigSource,
    stored: Option<&LastGood>,
) -> Result<LiveConfig<T>, Error> {
    wait_for_rewrite(&source.path);
    // What a writer has put there so far means nothing. `follow` reads the file when it is done.
    let earlier =
        stored.filter(|it| it.is_from(&source.path) && Writer::of(&source.path).is_some());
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

fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| !it.is_file())
}

fn wait_for_rewrite(path: &Path) {
    let is_in_flux = |or_filled: bool| {
        path.metadata().is_ok_and(|file| {
            let age = file.modified().ok().and_then(|at| at.elapsed().ok());
            let settle = match file.len() {
                0 => SETTLE_EMPTY,
                _ if or_filled => SETTLE,
                _ => Duration::ZERO,
            };
            file.is_file() && age.is_some_and(|age| age < settle)
        })
    };
    for round in 0..SETTLE_EMPTY.as_millis() / SETTLE.as_millis() {
        if !is_in_flux(round > 0) {
            return;
        }
        thread::sleep(SETTLE);
    }
}

/// Accepts anything: the type of a key that NFD has and that means nothing here.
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
