//! Names the sources behind a node's contributions, for `explain`.

use std::sync::Arc;

use super::{FeatureRow, Inputs, Publisher, RuleRow, Speaker, Store};
use crate::{
    features::Packed,
    rules::explain::{LABELS_DENIED, Ledger, Party},
};

impl Inputs {
    /// Who asks for what on the node `name`; `None` if it is silent.
    pub fn ledger<'a>(
        &self,
        store: &Store,
        name: &str,
        rules: &'a [Arc<RuleRow>],
    ) -> Option<Ledger<'a>> {
        let speaker = self.speaker()?;
        let nfd = self.nfd.as_ref().filter(|_| speaker == Speaker::NfdWorker);
        let denied = self.settings.deny_feature_labels.then_some(LABELS_DENIED);
        let mut parties: Vec<_> = self.others.iter().map(|row| party(row, denied)).collect();
        let worker = self.worker.report.as_ref().map(|report| Party {
            name: "worker".into(),
            labels: report.labels.attributes.as_ref().unwrap_or(Packed::none()),
            origins: report.origins.as_deref(),
            ignored: None,
        });
        if let Some(report) = worker.or(nfd.map(|row| party(row, None))) {
            parties.insert(self.report_place, report);
        }

        let all = store.cache.features.rows.about(name);
        for (key, row) in &all {
            if !self
                .others
                .iter()
                .chain(nfd)
                .any(|used| used.subject.key == *key)
            {
                let why = if row.publisher == Publisher::HandBack {
                    "`nodemark admin hand-back` wrote it, for NFD's master"
                } else if !store.selects(&self.settings, key) {
                    "restrictions.nodeFeatureNamespaceSelector does not select its namespace"
                } else if self.distrusted.as_ref() == Some(key) {
                    LABELS_DENIED
                } else {
                    "it is from NFD or GFD, and a newer worker has taken its place"
                };
                parties.push(party(row, Some(why)));
            }
        }
        let (contributions, sets) = (
            self.contributions(self.worker.report.as_deref()),
            rules.iter().map(|row| &row.rules),
        );
        Some(Ledger::new(
            &contributions,
            &parties,
            sets,
            &self.settings.policy,
            &|kind, key| self.node.as_ref()?.value(kind, key),
        ))
    }
}

fn party<'a>(row: &'a FeatureRow, ignored: Option<&'static str>) -> Party<'a> {
    Party {
        name: format!("NodeFeature {}", row.subject.key),
        labels: &row.labels,
        origins: None,
        ignored,
    }
}
