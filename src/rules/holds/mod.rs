//! A hold keeps some keys of one Node as they are, for a reason.
//!
//! An input that is unknown or broken holds the keys that it could have given, and no others. Those
//! keys are identified by patterns. If the master has seen which input gave a key, that evidence
//! takes precedence over the patterns.

mod reason;

pub use self::reason::{Eviction, HoldReason};
use super::{
    filter::{ItemKeys, ItemKind},
    provenance::{Input, KeyId, Provenance, Rank},
};
use crate::{
    api::nfd::{Taint, TaintEffect},
    features::{SOURCE_NAMES, key_pattern::KeyPattern, names::FEATURE_NAMESPACE},
    text,
};

/// Keeps the keys in `scope` as they are on the Node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hold {
    pub scope: HoldScope,
    pub reason: HoldReason,
}

/// Which changes a hold prevents.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HoldScope {
    /// Nothing on the Node changes.
    Node,
    /// Nothing is removed from the Node.
    Removals,
    /// The keys that `input` could have given are not removed. They also keep their values, unless
    /// the new value comes from an input of `rank` or above, which would have overridden `input`
    /// anyway. Keys that the Node lacks are still added.
    Output {
        input: Input,
        keys: Vec<(ItemKind, KeyPattern)>,
        rank: Rank,
    },
    /// These keys are not added, changed or removed.
    Keys(ItemKeys),
}

/// One item that is added, changed or removed. A taint's key is `key:Effect`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ItemChange {
    pub kind: ItemKind,
    pub key: String,
    pub before: Option<String>,
    pub after: Option<String>,
    /// The Node lists the key as nodemark's.
    pub is_owned: bool,
}

impl ItemChange {
    pub fn id(&self) -> KeyId {
        KeyId::new(self.kind, &self.key)
    }

    /// Whether it sets a taint that evicts the pods which do not tolerate it.
    pub fn sets_no_execute(&self) -> bool {
        let (_, effect) = Taint::split_identity(&self.key);
        self.kind == ItemKind::Taint
            && self.after.is_some()
            && effect == Some(TaintEffect::NoExecute)
    }
}

impl HoldScope {
    pub fn one_key(kind: ItemKind, key: &str) -> Self {
        Self::Keys([(kind, key.into())].into())
    }

    /// The scope for an input that could have given any key.
    pub fn any_output(input: Input, rank: Rank) -> Self {
        let keys = ItemKind::ALL.map(|kind| (kind, KeyPattern::any())).into();
        Self::Output { input, keys, rank }
    }

    /// The scope for the labels that a worker derives from `set`. `worker` is the range of ranks
    /// that the worker's inputs have.
    pub fn labels_of_set(set: &str, worker: std::ops::Range<Rank>) -> Self {
        let source = set.split('.').next().unwrap_or_default();
        let built_in = |patterns| (Input::Source(source.into()), patterns, worker.start);
        let (input, patterns, rank) = match source {
            "local" => (
                Input::FeatureFile(String::new()),
                vec!["*".into()],
                worker.end,
            ),
            "custom" => (
                Input::WorkerRule(String::new()),
                vec!["*".into()],
                worker.end,
            ),
            "nvidia" if set == "nvidia.host" => built_in(vec![
                "nvidia.com/gpu.machine".into(),
                "nvidia.com/vgpu.*".into(),
            ]),
            "nvidia" if set == "nvidia.clique" => built_in(vec!["nvidia.com/gpu.clique".into()]),
            "nvidia" => built_in(vec!["nvidia.com/*".into()]),
            "rdma" => built_in(Vec::new()),
            _ if SOURCE_NAMES.contains(&source) => {
                built_in(vec![format!("{FEATURE_NAMESPACE}/{source}-*")])
            }
            // Nothing is known of this source or provider, so its labels could be anything.
            _ => built_in(vec!["*".into()]),
        };
        let label = |pattern: String| (ItemKind::Label, KeyPattern::new(pattern));
        let keys = patterns.into_iter().map(label).collect();
        Self::Output { input, keys, rank }
    }

    /// Whether this scope holds `change`. `asked` has the inputs that give each key now, and `seen`
    /// has those that gave it in earlier updates.
    pub fn covers(&self, change: &ItemChange, asked: &Provenance, seen: &Provenance) -> bool {
        let (input, keys, rank) = match self {
            Self::Node => return true,
            Self::Removals => return change.after.is_none(),
            Self::Keys(keys) => return keys.contains(&(change.kind, change.key.clone())),
            Self::Output { input, keys, rank } => (input, keys, *rank),
        };
        let mut patterns = (keys.iter())
            .filter(|(kind, pattern)| *kind == change.kind && pattern.matches(&change.key))
            .peekable();
        if change.before.is_none() || patterns.peek().is_none() {
            return false;
        }
        let is_named = patterns.any(|(_, pattern)| pattern.is_one_key());
        let mut producers = seen.of(change.id()).map(|(_, producer)| producer);
        let was_given = producers.clone().any(|producer| input.includes(producer));
        let is_unaccounted = producers.clone().next().is_none();
        if change.after.is_none() {
            return is_named
                || was_given
                || is_unaccounted
                || producers.any(|producer| input.may_replace(producer));
        }
        let winner = asked.of(change.id()).next_back();
        let could_win = winner.is_none_or(|(of, winner)| of < rank && !input.includes(winner));
        // A worker's file or rule could override any label. That alone is no reason to hold a value
        // which another input accounts for.
        could_win && (is_named || was_given || (is_unaccounted && !input.is_in_worker()))
    }

    /// Whether `key` matches the pattern of a key that the held input could give.
    pub fn could_produce(&self, kind: ItemKind, key: &str) -> bool {
        matches!(self, Self::Output { keys, .. }
            if keys.iter().any(|(of, pattern)| *of == kind && pattern.matches(key)))
    }

    /// Describes the held keys for an admin, one in each line.
    pub fn describe(&self) -> Vec<String> {
        let item =
            |kind: ItemKind, key: &str| format!("{} {}", kind.name(), text::showable(key, 320));
        match self {
            Self::Node => vec!["every change".into()],
            Self::Removals => vec!["every removal".into()],
            Self::Keys(keys) => keys.iter().map(|(kind, key)| item(*kind, key)).collect(),
            Self::Output { keys, .. } => (keys.iter())
                .map(|(kind, pattern)| item(*kind, pattern.as_str()))
                .collect(),
        }
    }
}
