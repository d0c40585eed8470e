//! Matches rules against features. Each layer builds on the one before it: `expression` tests one
//! element, `term` tests one feature set, `rule` tests one node, `run` runs objects in order
//! within their budgets, and `evaluate` collects the output.

mod conditions;
mod error;
mod evaluate;
mod expression;
mod meter;
mod outputs;
mod rule;
mod rule_set;
mod run;
mod scope;
mod templated_map;
mod term;
#[cfg(test)]
mod tests;
mod trace;
mod version;

pub use conditions::Conditions;
pub use evaluate::{Evaluation, GroupMatch, evaluate, evaluate_labels, membership};
pub use outputs::OutputHistory;
pub use rule::{expressions, taint_pattern};
pub use rule_set::RuleSet;
pub use run::{MatchedRule, Traces};
pub use scope::{is_reference, resolve};
pub use term::FailedTerm;
pub use trace::{RuleResult, RuleTrace};
