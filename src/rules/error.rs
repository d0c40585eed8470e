//! The error of one rule, as logs, Events and holds show it.

use crate::text;

/// What is wrong with one rule. It is displayed as one line that is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error)]
#[error("{}: rule \"{rule}\": {cause}", text::escape(object))]
pub struct RuleError {
    /// The name of the object or file that has the rule.
    pub object: String,
    /// The rule's name, already escaped.
    pub rule: String,
    /// What is wrong, already escaped.
    pub cause: String,
}
