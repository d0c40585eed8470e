//! What an explanation consists of: items, and the claims that inputs make to them.

use crate::{
    features::ClaimOutcome,
    rules::{engine::FailedTerm, filter::ItemKind},
};

/// One label, annotation, resource or taint, and why the Node has it or lacks it.
#[derive(Clone, Debug)]
pub struct ExplainedItem {
    pub kind: ItemKind,
    pub key: String,
    pub state: ItemState,
    /// The value that the Node has.
    pub value: Option<String>,
    /// The desired value.
    pub wanted: Option<String>,
    /// The input that `wanted` is from. Empty if there is none.
    pub source: String,
    /// More about `state`. May be empty.
    pub reason: String,
    /// Every input that asks for the item, or might. Those that do are in order of precedence.
    pub claims: Vec<ItemClaim>,
}

impl ExplainedItem {
    /// An item that the Node lacks, and that no input asks for.
    pub(super) fn absent(kind: ItemKind, key: &str) -> Self {
        Self {
            kind,
            key: key.into(),
            state: ItemState::Absent,
            value: None,
            wanted: None,
            source: String::new(),
            reason: String::new(),
            claims: Vec::new(),
        }
    }
}

/// How an item on a Node relates to the desired state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ItemState {
    /// nodemark owns it, and it has the desired value.
    Set,
    /// A write is due.
    Pending,
    /// A write would be due, but the brake or a backoff delays it.
    Held,
    /// nodemark owns it, and some other hold keeps it as it is.
    Kept,
    /// Someone else owns it.
    Foreign,
    /// The Node does not have it.
    Absent,
}

impl ItemState {
    /// The state's name in the output of `explain`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Set => "set",
            Self::Pending => "pending",
            Self::Held => "held",
            Self::Kept => "kept",
            Self::Foreign => "foreign",
            Self::Absent => "absent",
        }
    }
}

/// One input's request for an item.
#[derive(Clone, Debug)]
pub struct ItemClaim {
    /// A source or a file of the worker, a NodeFeature, or a rule.
    pub source: String,
    /// The value as the input wrote it, if that is known.
    pub value: Option<String>,
    pub outcome: ClaimOutcome,
    /// Why the claim was rejected. Empty if it was not.
    pub reason: String,
    /// For a rule that did not match, the false terms that `reason` describes.
    pub terms: Vec<FailedTerm>,
}
