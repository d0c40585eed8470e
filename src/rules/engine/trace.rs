//! The result of each rule on one node. Traces are recorded only for callers that explain labels.

use std::fmt;

use super::{RuleSet, rule::Rule};
use crate::{api::v1::FailedTerm, features::Attributes, text};

/// One rule, and how its evaluation ended.
pub struct Trace<'a> {
    pub set: &'a RuleSet,
    pub rule: &'a Rule,
    pub end: End,
}

/// How the evaluation of one rule ended on one node.
pub enum End {
    /// The rule matched, and gave these labels (its static ones and its template's).
    Matched(Attributes),
    /// The rule did not match. Holds the first false term of each alternative that was tried.
    Missed(Vec<FailedTerm>),
    /// The rule failed with this error.
    Failed(String),
    /// The rule was skipped for this reason: it reads something that is unknown.
    Skipped(String),
}

impl End {
    /// Why the rule's labels do not apply. `None` if it matched.
    pub fn rejection(&self) -> Option<(&'static str, String)> {
        match self {
            Self::Matched(_) => None,
            Self::Missed(terms) => {
                let terms: Vec<_> = terms.iter().map(ToString::to_string).collect();
                Some(("unmatched", text::shorten(&terms.join("; "), 1024)))
            }
            Self::Failed(cause) => Some(("failed", cause.clone())),
            Self::Skipped(reason) => Some(("skipped", reason.clone())),
        }
    }
}

impl fmt::Display for FailedTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            feature,
            element,
            expected,
            actual,
        } = self;
        let space = if element.is_empty() { "" } else { " " };
        write!(
            f,
            "{feature}{space}{element}: expected {expected}, found {actual}"
        )
    }
}
