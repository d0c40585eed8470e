//! The ways in which a rule can end without either matching or not matching.

use super::meter::Exhausted;

/// Why a rule could not be evaluated on a node.
#[derive(Clone, Debug)]
pub enum EvalError {
    /// The rule is valid, but the node has data that it cannot use, such as text where it compares
    /// numbers. The rule produces nothing on that node, as in NFD.
    UnusableData(String),
    /// The rule has an error, so its intended output is unknown.
    Broken(String),
    /// The rule reads a feature set that is unknown, and is skipped.
    Unknown(String),
}

/// Users never see this error, because the rule's whole object is refused.
impl From<Exhausted> for EvalError {
    fn from(_: Exhausted) -> Self {
        Self::Broken("the rule is over its budget".into())
    }
}
