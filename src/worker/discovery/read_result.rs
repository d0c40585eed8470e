//! What one attempt to read a set gave, before last good values are filled in.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{
    features::{Attributes, FeatureSet},
    files::dir::{Dir, ReadError},
};

/// The result of reading one set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadResult {
    Found(Arc<FeatureSet>, OptionalFileErrors),
    /// The machine does not have it. This is trusted even if it had the set before.
    Absent,
    /// A file is missing that a running machine never loses, though a container may lose the mount.
    /// If the set has no last good value, `otherwise` is used, and `None` means that it is absent.
    Missing {
        reason: String,
        otherwise: Option<Arc<FeatureSet>>,
    },
    Failed(String),
}

impl ReadResult {
    pub fn attributes<const N: usize>(pairs: [(&str, String); N]) -> Self {
        let pairs = pairs.map(|(name, value)| (name.to_owned(), value));
        FeatureSet::of_attributes(pairs.into()).into()
    }

    pub fn missing(path: &Path) -> Self {
        Self::Absent.unless_remembered(path)
    }

    /// Marks this result as suspect because `path` is missing. It is then used only if the set has
    /// no last good value.
    pub fn unless_remembered(self, path: &Path) -> Self {
        let otherwise = match self {
            Self::Found(set, _) => Some(set),
            Self::Absent => None,
            Self::Missing { otherwise, .. } => otherwise,
            Self::Failed(_) => return self,
        };
        let reason = format!("{} has gone", path.display());
        Self::Missing { reason, otherwise }
    }
}

impl From<FeatureSet> for ReadResult {
    fn from(set: FeatureSet) -> Self {
        OptionalFileErrors::default().into_result(set)
    }
}

/// A reader that returns "not found" as an error says that the file should be there.
impl From<ReadError> for ReadResult {
    fn from(error: ReadError) -> Self {
        if error.is_not_found() {
            Self::missing(&error.path)
        } else {
            Self::Failed(error.to_string())
        }
    }
}

/// The errors from reading a set's optional files. If a file has always failed, the set just lacks
/// that element. A new error fails the whole read, since it would remove an element that was there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OptionalFileErrors(BTreeSet<String>);

impl OptionalFileErrors {
    pub fn add(&mut self, error: &ReadError) {
        self.0.insert(error.to_string());
    }

    /// Adds the file at `path` to `attributes` as `name`, if it has a value.
    pub fn read(&mut self, attributes: &mut Attributes, name: &str, dir: &Dir, path: &str) {
        match dir.text(path) {
            Ok(value) => drop(attributes.insert(name.to_owned(), value)),
            Err(error) if has_no_value(&error) => {}
            Err(error) => self.add(&error),
        }
    }

    /// The result for a `set` that was read with these gaps.
    pub fn into_result(self, set: FeatureSet) -> ReadResult {
        ReadResult::Found(Arc::new(set), self)
    }

    /// The first gap that `earlier` did not have.
    pub fn new_since<'a>(&'a self, earlier: &'a Self) -> Option<&'a String> {
        self.0.difference(&earlier.0).next()
    }

    pub fn first(&self) -> Option<&String> {
        self.0.first()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// How drivers say "does not apply", as for the speed of a link that is down.
fn has_no_value(error: &ReadError) -> bool {
    error.is_not_found()
        || matches!(
            Errno::from_io_error(&error.cause),
            Some(Errno::INVAL | Errno::NXIO | Errno::NODATA | Errno::OPNOTSUPP)
        )
}
