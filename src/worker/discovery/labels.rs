//! Collects the labels that a worker asks for, and records where each is from.

use std::sync::Arc;

use crate::{
    features::{Attributes, LabelHold, Origin, OriginKind, Rejection, Report, names, origins},
    gocompat::pattern::Pattern,
    rules::{
        custom::CustomOutput,
        holds::{Hold, HoldScope},
    },
    worker::config::check_label,
};

/// Collects labels from sources, rules and files. A later label overrides an earlier one.
pub struct LabelCollector<'a> {
    /// `core.labelWhiteList`.
    allowed: Option<&'a Pattern>,
    accepted: Attributes,
    origins: Vec<Origin>,
    holds: Vec<LabelHold>,
}

impl<'a> LabelCollector<'a> {
    pub fn new(allowed: Option<&'a Pattern>) -> Self {
        Self {
            allowed,
            accepted: Attributes::new(),
            origins: Vec::new(),
            holds: Vec::new(),
        }
    }

    /// Adds the labels of one source, and returns warnings about invalid ones. If `left_out` gives
    /// a reason, the labels are not added, and are only recorded as dropped.
    pub fn add(
        &mut self,
        source: &str,
        labels: impl IntoIterator<Item = (String, String)>,
        left_out: Option<&str>,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        for (key, value) in labels {
            let dropped = match left_out {
                Some(reason) => Some(reason.into()),
                None => self.try_insert(&key, &value, &mut warnings),
            };
            self.record_origin(source, key, value, dropped);
        }
        warnings
    }

    /// Adds the labels and holds of the worker's rules, and returns warnings about invalid labels.
    /// If several rules give one key, only the last one's value is checked.
    pub fn add_from_rules(&mut self, mut output: CustomOutput) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut dropped = Attributes::new();
        for (key, value) in output.labels {
            let reason = self.try_insert(&key, &value, &mut warnings);
            if let (Ok(()), Err(problem)) = (names::check_key(&key), check_label(&key, &value)) {
                self.hold(&OriginKind::WorkerRule.any(), vec![key.clone()], problem);
            }
            dropped.extend(reason.map(|reason| (key, reason)));
        }
        for origin in &mut output.origins {
            if let (None, Some(reason)) = (&origin.rejection, dropped.get(&origin.key)) {
                origin.rejection = Some(Rejection::dropped(reason));
            }
        }
        self.origins.append(&mut output.origins);
        for Hold { scope, reason } in output.holds {
            if let HoldScope::Output { keys, .. } = scope {
                let keys = keys.iter().map(|(_, pattern)| pattern.to_string());
                self.hold(
                    &OriginKind::WorkerRule.any(),
                    keys.collect(),
                    reason.to_string(),
                );
            }
        }
        warnings
    }

    /// Adds labels without checking them or applying `core.labelWhiteList`.
    pub fn add_unfiltered(&mut self, source: &str, labels: Attributes) {
        for (key, value) in labels {
            self.accepted.insert(key.clone(), value.clone());
            self.record_origin(source, key, value, None);
        }
    }

    /// Asks the master to keep the labels that match `keys` as they are on the Node.
    pub fn hold(&mut self, source: &str, keys: Vec<String>, reason: String) {
        let source = source.into();
        self.holds.push(LabelHold {
            source,
            keys,
            reason,
        });
    }

    /// A report with the labels, their origins and the holds.
    pub fn finish(self) -> Report {
        Report {
            origins: origins::pack(&self.origins, &self.accepted).map(Arc::new),
            labels: self.accepted,
            holds: LabelHold::bounded(self.holds),
            ..Report::default()
        }
    }

    /// Adds one label if it passes the checks. Otherwise returns why it is dropped.
    fn try_insert(&mut self, key: &str, value: &str, warnings: &mut Vec<String>) -> Option<String> {
        let name = names::split(key).1;
        if self.allowed.is_some_and(|allowed| !allowed.is_match(name)) {
            return Some("its name does not match the worker's core.labelWhiteList".into());
        }
        if let Err(problem) = check_label(key, value) {
            warnings.push(problem.clone());
            return Some(problem);
        }
        self.accepted.insert(key.into(), value.into());
        None
    }

    fn record_origin(&mut self, source: &str, key: String, value: String, dropped: Option<String>) {
        self.origins.push(Origin {
            source: source.into(),
            key,
            value: Some(value),
            rejection: dropped.map(Rejection::dropped),
        });
    }
}
