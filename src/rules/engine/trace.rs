//! What became of each rule on one node. It is recorded only when someone asks.

use std::fmt;

use super::{RuleSet, rule::Rule};
use crate::{api::v1::FailedTerm, features::Attributes, text};

pub struct Trace<'a> {
    pub set: &'a RuleSet,
    pub rule: &'a Rule,
    pub end: End,
}

pub enum End {
    /// With its labels, as written or printed.
    Matched(Attributes),
    /// With the term that ended each way to match.
    Missed(Vec<FailedTerm>),
    Failed(String),
    Skipped(String),
}

impl End {
    /// The outcome of the rule's claims and the reason, unless it matched.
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
