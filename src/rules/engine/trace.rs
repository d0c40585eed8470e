//! The result of each rule on one node. Traces are recorded only for callers that explain labels.

use super::{rule::CompiledRule, rule_set::RuleSet, term::FailedTerm};
use crate::{
    features::{Attributes, ClaimOutcome, Rejection},
    text,
};

/// One rule, and how its evaluation ended.
pub struct RuleTrace<'a> {
    pub set: &'a RuleSet,
    pub rule: &'a CompiledRule,
    pub result: RuleResult,
}

/// How the evaluation of one rule ended on one node.
pub enum RuleResult {
    /// The rule matched, and gave these labels (its static ones and its template's).
    Matched(Attributes),
    /// The rule did not match. Holds the first false term of each alternative that was tried.
    Unmatched(Vec<FailedTerm>),
    /// The rule failed with this error.
    Failed(String),
    /// The rule was skipped for this reason: it reads something that is unknown.
    Skipped(String),
}

impl RuleResult {
    /// Why the rule's labels do not apply. `None` if it matched.
    pub fn rejection(&self) -> Option<Rejection> {
        let (outcome, reason) = match self {
            Self::Matched(_) => return None,
            Self::Unmatched(terms) => {
                let terms: Vec<_> = terms.iter().map(ToString::to_string).collect();
                (
                    ClaimOutcome::Unmatched,
                    text::shorten(&terms.join("; "), 1024),
                )
            }
            Self::Failed(cause) => (ClaimOutcome::Failed, cause.clone()),
            Self::Skipped(reason) => (ClaimOutcome::Skipped, reason.clone()),
        };
        Some(Rejection { outcome, reason })
    }
}
