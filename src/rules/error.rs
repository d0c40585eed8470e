//! The error of one rule, as logs, Events and holds show it.

use std::fmt;

use crate::text;

/// What is wrong with one rule. It is displayed as one line that is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleError {
    /// The name of the object or file that has the rule.
    pub object: String,
    /// The rule's name, already escaped. It is empty if the error is about the whole object.
    pub rule: String,
    /// What is wrong, already escaped.
    pub cause: String,
}

impl RuleError {
    /// The message without the object's name.
    pub fn within_object(&self) -> String {
        match self.rule.as_str() {
            "" => self.cause.clone(),
            rule => format!("rule \"{rule}\": {}", self.cause),
        }
    }
}

impl fmt::Display for RuleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}",
            text::escape(&self.object),
            self.within_object()
        )
    }
}
