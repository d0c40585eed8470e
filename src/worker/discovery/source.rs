//! The shape of a hardware source, and one pass over it.

use std::{io, path::PathBuf};

use super::{Host, read_result::ReadResult};
use crate::{
    features::{Attributes, Features, Packed},
    files::dir::{Dir, ReadError},
    worker::config::WorkerConfig,
};

/// Sets that are switched on and off together, and the labels that follow from them.
pub struct FeatureSource {
    pub name: &'static str,
    pub sets: &'static [SetReader],
    /// The built-in labels, without their namespace and `<source>-`.
    pub labels: fn(&Features, &WorkerConfig) -> Attributes,
}

/// How one feature set is read.
pub struct SetReader {
    pub name: &'static str,
    read: ReadFn,
    mount: Option<&'static str>,
    scope: fn(&ReadContext) -> Option<String>,
}

type ReadFn = fn(&ReadContext) -> Result<ReadResult, ReadError>;

/// What a reader may look at.
pub struct ReadContext<'a> {
    /// The set that is asked for.
    pub set: &'static str,
    pub root: Dir<'a>,
    pub node_name: &'a str,
    pub config: &'a WorkerConfig,
    /// The last good values, for a large set to share when nothing in it has changed.
    pub remembered: &'a Features,
}

/// One attempt to read one set.
#[derive(Clone, Debug)]
pub struct ReadAttempt {
    pub set: &'static str,
    pub result: ReadResult,
    /// See [`SetReader::valid_for`]. `None` if the set has no scope, or if that is not known either.
    pub scope: Option<String>,
}

impl SetReader {
    pub const fn new(name: &'static str, read: ReadFn) -> Self {
        Self {
            name,
            read,
            mount: None,
            scope: |_| None,
        }
    }

    /// A set for which a missing file means "not present". That is trusted only while `/sys` is
    /// mounted.
    pub const fn in_sysfs(name: &'static str, read: ReadFn) -> Self {
        Self {
            mount: Some("sys"),
            ..Self::new(name, read)
        }
    }

    /// A value is forgotten when `scope` changes: one kernel's config says nothing of the next.
    pub const fn valid_for(self, scope: fn(&ReadContext) -> Option<String>) -> Self {
        Self { scope, ..self }
    }

    fn attempt(&self, context: &ReadContext) -> ReadAttempt {
        let lost = || lost_mount(&context.root, self.mount?);
        let lost_before = lost();
        let result = (self.read)(context).unwrap_or_else(ReadResult::from);
        ReadAttempt {
            set: self.name,
            result: match lost_before.or_else(lost) {
                Some(path) => result.unless_remembered(&path),
                None => result,
            },
            scope: (self.scope)(context),
        }
    }
}

/// Returns the path of `mount` if it has gone, which leaves nothing or an empty folder.
fn lost_mount(root: &Dir, mount: &str) -> Option<PathBuf> {
    let lost = match root.enter(mount).and_then(|dir| dir.names()) {
        Ok(names) => names.is_empty(),
        Err(error) => error.is_not_found(),
    };
    lost.then(|| root.show(mount))
}

impl FeatureSource {
    /// Reads every set. This blocks, and may hang in a driver or on a disk.
    pub fn read(
        &self,
        host: &Host,
        config: &WorkerConfig,
        remembered: &Features,
    ) -> Vec<ReadAttempt> {
        let context = |set: &SetReader| ReadContext {
            set: set.name,
            root: Dir::root(&host.root),
            node_name: &host.node_name,
            config,
            remembered,
        };
        self.sets
            .iter()
            .map(|set| set.attempt(&context(set)))
            .collect()
    }

    /// Marks every set as failed, for a [`Self::read`] that hung or panicked.
    pub fn failed(&self, reason: &str) -> Vec<ReadAttempt> {
        let failed = |set: &SetReader| ReadAttempt {
            set: set.name,
            result: ReadResult::Failed(reason.to_owned()),
            scope: None,
        };
        self.sets.iter().map(failed).collect()
    }
}

/// The attributes of the set `name`: none unless it was found.
pub fn attributes<'a>(features: &'a Features, name: &str) -> &'a Packed {
    let set = features.get(name);
    set.and_then(|set| set.attributes.as_ref())
        .unwrap_or(Packed::none())
}

/// The instances of the set `name`: none unless it was found.
pub fn instances<'a>(features: &'a Features, name: &str) -> &'a [Packed] {
    let set = features.get(name);
    set.and_then(|set| set.instances.as_deref()).unwrap_or(&[])
}

/// The label `true` for each name whose condition holds.
pub fn true_if<const N: usize>(conditions: [(&str, bool); N]) -> Attributes {
    conditions
        .into_iter()
        .filter(|&(_, holds)| holds)
        .map(|(name, _)| (name.to_owned(), "true".to_owned()))
        .collect()
}

pub fn is_number(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_digit())
}

/// The kernel's release, as `uname -r` prints it.
pub fn release(context: &ReadContext) -> Result<String, ReadError> {
    const PATH: &str = "proc/sys/kernel/osrelease";
    let release = context.root.text(PATH)?;
    if release.is_empty() {
        let cause = io::Error::other("it is empty");
        return Err(ReadError::new(context.root.show(PATH), cause));
    }
    Ok(release)
}
