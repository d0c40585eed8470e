//! The reasons for holds, and their wording.

use std::fmt;

use crate::{rules::error::RuleError, text};

/// Why a hold exists. All text in it is already escaped.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HoldReason {
    /// The node has had a worker, but the master has no report from it.
    Silent,
    /// The worker could not read a set, and has no earlier value of it.
    UnknownSet { set: String, cause: String },
    /// The rule reads something that is unknown, or that a broken rule might have given.
    SkippedRule(RuleError),
    /// The rule has an error, or gives an invalid item.
    BrokenRule(RuleError),
    /// A NodeFeature gives an invalid item, or features that put rules over their budget.
    InvalidNodeFeature(String),
    /// One of the worker's own rules or files is skipped, or has an error.
    Worker(String),
    /// Rules or NodeFeatures cannot be decoded or listed, or were deleted along with their CRD.
    UnknownObjects(String),
    /// The change comes from a NodeFeatureRule or NodeFeature that has been deleted since.
    DeletedObject,
    /// Someone else has set the key, and `restrictions.allowOverwrite` is false.
    Foreign,
    /// The Node lists the key as nodemark's, but the master could not have written it, for this
    /// reason.
    NotPermitted(String),
    /// Too many nodes have had this change. `key` is what `admin approve` takes.
    Brake { key: String, eviction: Eviction },
    /// The key has been written too often, because the named writer keeps changing it.
    Rival(String),
    /// The key has been written too often, because its input keeps changing.
    Flapping,
}

/// Why the brake counts a change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Eviction {
    /// The DaemonSet `namespace/name` would stop selecting the node.
    DaemonSet(String),
    /// The GPU Operator places the driver's pod by this label.
    GpuOperator,
    NoExecuteTaint,
    /// DaemonSets cannot be listed, so one of them may select on any label.
    DaemonSetsUnknown,
    /// With `maxRemovals` set, every removal counts.
    MaxRemovals,
}

impl HoldReason {
    /// Every value of [`Self::name`].
    pub const NAMES: [&str; 12] = [
        "silent",
        "unknown_set",
        "skipped_rule",
        "broken_rule",
        "invalid_node_feature",
        "worker",
        "unknown_objects",
        "deleted_object",
        "foreign",
        "not_permitted",
        "brake",
        "contested",
    ];

    /// The reason's name in metrics and JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Silent => "silent",
            Self::UnknownSet { .. } => "unknown_set",
            Self::SkippedRule(_) => "skipped_rule",
            Self::BrokenRule(_) => "broken_rule",
            Self::InvalidNodeFeature(_) => "invalid_node_feature",
            Self::Worker(_) => "worker",
            Self::UnknownObjects(_) => "unknown_objects",
            Self::DeletedObject => "deleted_object",
            Self::Foreign => "foreign",
            Self::NotPermitted(_) => "not_permitted",
            Self::Brake { .. } => "brake",
            Self::Rival(_) | Self::Flapping => "contested",
        }
    }

    /// Whether the node may lack keys that it will get once an input is readable, or is back. Errors in
    /// rules do not count, or one broken rule would keep every new node out of service.
    pub fn awaits_input(&self) -> bool {
        self.is_unreadable_input() || *self == Self::DeletedObject
    }

    /// Whether something could not be read, as opposed to being wrong.
    pub fn is_unknown(&self) -> bool {
        self.is_unreadable_input() || matches!(self, Self::SkippedRule(_))
    }

    fn is_unreadable_input(&self) -> bool {
        matches!(
            self,
            Self::Silent | Self::UnknownSet { .. } | Self::UnknownObjects(_)
        )
    }

    /// Whether the change is known to be wanted, and only waits for an approval or a backoff.
    pub fn is_delay(&self) -> bool {
        matches!(self, Self::Brake { .. } | Self::Rival(_) | Self::Flapping)
    }

    /// The reason without the details that differ from node to node, so that holds can be grouped.
    #[must_use]
    pub fn without_node_details(&self) -> Self {
        match self {
            Self::UnknownSet { set, .. } => Self::UnknownSet {
                set: set.clone(),
                cause: String::new(),
            },
            other => other.clone(),
        }
    }
}

/// A clause that can follow "because".
impl fmt::Display for HoldReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent => write!(f, "the node is silent, so nothing on it changes"),
            Self::UnknownSet { set, cause } if cause.is_empty() => write!(f, "{set} is unknown"),
            Self::UnknownSet { set, cause } => write!(f, "{set} is unknown: {cause}"),
            Self::SkippedRule(RuleError {
                object,
                rule,
                cause,
            }) => {
                let object = text::escape(object);
                write!(f, "{object}: rule \"{rule}\" was skipped: {cause}")
            }
            Self::BrokenRule(error) => error.fmt(f),
            Self::InvalidNodeFeature(what) | Self::Worker(what) | Self::UnknownObjects(what) => {
                f.write_str(what)
            }
            Self::DeletedObject => write!(
                f,
                "the change comes from a NodeFeatureRule or NodeFeature that has been deleted"
            ),
            Self::Foreign => write!(
                f,
                "someone else has set it, and restrictions.allowOverwrite is false"
            ),
            Self::NotPermitted(why) => write!(
                f,
                "the Node lists it as nodemark's, but nodemark may not write it ({why}); if it should go, remove it with kubectl"
            ),
            Self::Brake { key, eviction } => write!(
                f,
                "the brake holds it, {eviction}; undo its cause, or run `nodemark admin approve {key}`"
            ),
            Self::Rival(rival) => write!(
                f,
                "{rival} keeps changing it, so repairs back off; stop that writer, or stop giving the key"
            ),
            Self::Flapping => write!(f, "its input keeps changing, so writes of it back off"),
        }
    }
}

/// A phrase that can follow "the brake holds it".
impl fmt::Display for Eviction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DaemonSet(name) => write!(f, "to keep the pods of DaemonSet {name}"),
            Self::GpuOperator => write!(f, "to keep the pods of the GPU Operator"),
            Self::NoExecuteTaint => write!(f, "to keep the pods that do not tolerate the taint"),
            Self::DaemonSetsUnknown => write!(f, "since DaemonSets cannot be listed"),
            Self::MaxRemovals => write!(f, "as maxRemovals asks"),
        }
    }
}
