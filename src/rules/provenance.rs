//! Which inputs give each key of one node.

use xxhash_rust::xxh64::xxh64;

use super::filter::ItemKind;
use crate::{
    api::nfd::GFD_PREFIX,
    features::{OriginKind, names},
};

/// A producer of a node's keys. In a hold, an empty name is a wildcard for every input of that
/// kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    /// A worker that does not report the origins of its labels, such as NFD's.
    Worker,
    /// A built-in source, such as `pci` or `nvidia`.
    Source(String),
    /// A rule that the worker runs itself.
    WorkerRule(String),
    /// A file in `features.d`.
    FeatureFile(String),
    /// A NodeFeature, by `namespace/name`.
    NodeFeature(String),
    /// A rule of a NodeFeatureRule. Its name is escaped.
    Rule { object: String, rule: String },
}

impl Input {
    /// Parses the name of a label's source in a worker's report.
    pub fn of_worker(origin: &str) -> Self {
        match OriginKind::parse(origin) {
            Some((OriginKind::Source, name)) => Self::Source(name.into()),
            Some((OriginKind::WorkerRule, name)) => Self::WorkerRule(name.into()),
            Some((OriginKind::FeatureFile, name)) => Self::FeatureFile(name.into()),
            None => Self::Worker,
        }
    }

    pub fn is_in_worker(&self) -> bool {
        !matches!(self, Self::NodeFeature(_) | Self::Rule { .. })
    }

    /// For a rule, the whole NodeFeatureRule that it is in. Any other input is returned unchanged.
    #[must_use]
    pub fn whole(&self) -> Self {
        match self {
            Self::Rule { object, .. } => Self::Rule {
                object: object.clone(),
                rule: String::new(),
            },
            other => other.clone(),
        }
    }

    /// Whether `other` is this input, or is matched by its wildcards.
    pub fn includes(&self, other: &Self) -> bool {
        let covers = |ours: &str, theirs: &str| ours.is_empty() || ours == theirs;
        match (self, other) {
            (Self::Worker, Self::Worker) => true,
            (Self::Source(ours), Self::Source(theirs))
            | (Self::WorkerRule(ours), Self::WorkerRule(theirs))
            | (Self::FeatureFile(ours), Self::FeatureFile(theirs))
            | (Self::NodeFeature(ours), Self::NodeFeature(theirs)) => covers(ours, theirs),
            (
                Self::Rule { object, rule },
                Self::Rule {
                    object: of,
                    rule: it,
                },
            ) => covers(object, of) && covers(rule, it),
            _ => false,
        }
    }

    /// Whether this input may have taken over the keys of `other`. Our sources take over from NFD
    /// and GFD, and a rule that is moved to another object takes over from its old self.
    pub fn may_replace(&self, other: &Self) -> bool {
        let is_gfd = match other {
            Self::FeatureFile(name) => name == "gfd",
            Self::NodeFeature(key) => names::split(key).1.starts_with(GFD_PREFIX),
            _ => false,
        };
        match (self, other) {
            (Self::Source(name), _) if name == "nvidia" && is_gfd => true,
            (Self::Rule { rule, .. }, Self::Rule { rule: earlier, .. }) => rule == earlier,
            _ => self.is_in_worker() && *other == Self::Worker,
        }
    }
}

/// An eight-byte hash of a key. The master keeps one for every key of every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(u64);

impl KeyId {
    /// A key in the default namespace gets the same ID whether or not the namespace is written.
    pub fn new(kind: ItemKind, key: &str) -> Self {
        let bare = names::in_feature_namespace(key);
        Self(xxh64(bare.unwrap_or(key).as_bytes(), kind as u64))
    }
}

/// An input's place in the order in which inputs apply. The higher rank wins.
pub type Rank = usize;

/// Which inputs give each key of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Provenance {
    /// Indexed by rank.
    inputs: Vec<Input>,
    /// Each key with the rank of an input that gives it, sorted for binary search.
    keys: Vec<(KeyId, Rank)>,
}

impl Provenance {
    /// `given` is in the order in which the inputs apply.
    pub fn new(given: impl IntoIterator<Item = (Input, Vec<KeyId>)>) -> Self {
        let mut provenance = Self::default();
        for (rank, (input, keys)) in given.into_iter().enumerate() {
            provenance.inputs.push(input);
            (provenance.keys).extend(keys.into_iter().map(|key| (key, rank)));
        }
        provenance.keys.sort_unstable();
        provenance
    }

    /// The inputs that give `key`, the winner last.
    pub fn of(&self, key: KeyId) -> impl DoubleEndedIterator<Item = (Rank, &Input)> + Clone {
        let start = self.keys.partition_point(|&(other, _)| other < key);
        let end = self.keys.partition_point(|&(other, _)| other <= key);
        let ranks = self.keys[start..end].iter();
        ranks.map(|&(_, rank)| (rank, &self.inputs[rank]))
    }

    /// The input whose value for `key` applies.
    pub fn winner(&self, kind: ItemKind, key: &str) -> Option<(Rank, &Input)> {
        self.of(KeyId::new(kind, key)).next_back()
    }

    /// The pairs of key and input that pass `keep`, grouped by input.
    pub fn select(
        &self,
        keep: impl Fn(KeyId, &Input) -> bool,
    ) -> impl Iterator<Item = (Input, Vec<KeyId>)> {
        let mut keys = vec![Vec::new(); self.inputs.len()];
        for &(key, rank) in &self.keys {
            if keep(key, &self.inputs[rank]) {
                keys[rank].push(key);
            }
        }
        let all = self.inputs.iter().zip(keys);
        all.filter(|(_, keys)| !keys.is_empty())
            .map(|(input, keys)| (input.clone(), keys))
    }
}
