//! Names the sources behind a node's contributions, for `explain`.

use std::sync::Arc;

use super::{FeatureAuthor, FeatureRow, NodeInputs, ReportSource, RuleRow, Store};
use crate::{
    features::Packed,
    rules::desired::Contribution,
    rules::explain::{Explanation, LABELS_DENIED, LabelSource},
};

impl NodeInputs {
    /// Which source asks for which key on the node `name`; `None` if the node is silent.
    pub fn explanation<'a>(
        &self,
        store: &Store,
        name: &str,
        rules: &'a [Arc<RuleRow>],
    ) -> Option<Explanation<'a>> {
        let report_source = self.report_source()?;
        let nfd = self
            .nfd
            .as_ref()
            .filter(|_| report_source == ReportSource::NfdWorker);
        let denied = self.settings.deny_feature_labels.then_some(LABELS_DENIED);
        let mut label_sources: Vec<_> = self
            .third_party
            .iter()
            .map(|row| label_source(row, denied))
            .collect();
        let worker = self.worker.report.as_ref().map(|report| LabelSource {
            name: "worker".into(),
            labels: report.labels.attributes.as_ref().unwrap_or(Packed::none()),
            origins: report.origins.as_deref(),
            ignored: None,
        });
        if let Some(report) = worker.or(nfd.map(|row| label_source(row, None))) {
            label_sources.insert(self.report_position, report);
        }

        let all = store.cache.features.rows.for_node(name);
        for (key, row) in &all {
            if !self
                .third_party
                .iter()
                .chain(nfd)
                .any(|used| used.subject.key == *key)
            {
                let why = if row.author == FeatureAuthor::HandBack {
                    "`nodemark admin hand-back` wrote it, for NFD's master"
                } else if !store.selects(&self.settings, key) {
                    "restrictions.nodeFeatureNamespaceSelector does not select its namespace"
                } else if self.untrusted_nfd.as_ref() == Some(key) {
                    LABELS_DENIED
                } else {
                    "it is from NFD or GFD, and a newer worker has taken its place"
                };
                label_sources.push(label_source(row, Some(why)));
            }
        }
        let (node_labels, sets) = (self.label_features(), rules.iter().map(|row| &row.rules));
        let mut contributions = self.contributions(self.worker.report.as_deref());
        contributions.push(Contribution::new(&node_labels, None));
        Some(Explanation::new(
            &contributions,
            &label_sources,
            sets,
            &self.settings.policy,
            &|kind, key| self.node.as_ref()?.value(kind, key),
        ))
    }
}

fn label_source<'a>(row: &'a FeatureRow, ignored: Option<&'static str>) -> LabelSource<'a> {
    LabelSource {
        name: format!("NodeFeature {}", row.subject.key),
        labels: &row.labels,
        origins: None,
        ignored,
    }
}
