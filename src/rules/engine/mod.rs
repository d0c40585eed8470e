//! Matches rules against features. Each layer builds on the one before it: `expression` tests one
//! element, `term` tests one feature set, `rule` tests one node, and `evaluate` runs rules in
//! order.

mod error;
mod evaluate;
mod expression;
mod outputs;
mod rule;
mod rule_set;
mod scope;
mod templated_map;
mod term;
#[cfg(test)]
mod tests;
mod trace;
mod version;

pub use evaluate::{
    Evaluation, GroupMatch, MatchedRule, Traces, evaluate, evaluate_labels, membership,
};
pub use outputs::OutputHistory;
pub use rule::{expressions, taint_pattern};
pub use rule_set::RuleSet;
pub use scope::{is_reference, resolve};
pub use term::FailedTerm;
pub use trace::{RuleResult, RuleTrace};
