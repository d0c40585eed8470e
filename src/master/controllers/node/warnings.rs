//! Turns the problems that a decision has found into metrics, Events and log lines.

use jiff::Timestamp;
use tracing::warn;

use super::decision::Decision;
use crate::{
    master::{
        cache::{NodeInputs, RuleSnapshot},
        events::{EventSubject, Events},
        guards::brake,
        metrics::MasterMetrics,
    },
    rules::RuleError,
};

/// Where the warnings about one node go.
pub struct NodeWarnings<'a> {
    pub events: &'a Events,
    pub metrics: &'a MasterMetrics,
    pub node: &'a EventSubject,
}

impl NodeWarnings<'_> {
    /// Warns of rules that failed, and of output that the filters dropped.
    pub fn warn_of_output(&self, decision: &Decision, inputs: &NodeInputs, rules: &RuleSnapshot) {
        let desired = &decision.comparison.target.desired;
        let warn_of_rule_error = |error: &RuleError| {
            if let Some(row) = rules.row(&error.object) {
                self.events.warn_of_rule_error(&row.subject, error);
            }
        };
        for dropped in &desired.dropped {
            let labels = [("kind", dropped.kind.name())];
            self.metrics.dropped.get_or_create(&labels).inc();
            let object = (dropped.culprit.as_ref()).and_then(|input| inputs.node_feature(input));
            // One cause can drop a key on thousands of nodes, so the warning is given once, on the
            // object at fault if there is one. `admin node` shows it for each node.
            if let Some(error) = dropped.rule_error() {
                warn_of_rule_error(&error);
            } else if let Some(row) = object {
                (self.events).warn_once(&row.subject, "InvalidObject", "", &dropped.to_string());
            } else if self.events.is_new(&dropped.to_string()) {
                warn!(node = self.node.key.name, "{dropped}");
            }
        }
        for error in &desired.errors {
            self.metrics.rule_errors.inc();
            warn_of_rule_error(error);
        }
    }

    /// Records an Event for each change with which this node has tripped the brake.
    pub fn warn_of_brake(&self, decision: &Decision) {
        for (change, eviction) in &decision.tripped {
            let key = (change.kind, change.key.clone());
            let message = format!(
                "the brake holds {}, here and on any further node, {eviction}; undo its cause, or run `nodemark admin approve {}`",
                brake::describe(&key, change.after.is_some()),
                change.key
            );
            let topic = format!("{key:?} {}", Timestamp::now());
            (self.events).warn_once(self.node, "ChangesHeld", &topic, &message);
        }
    }
}
