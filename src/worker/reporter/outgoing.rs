//! A report as it is sent: a digest for each set, and the sets themselves when the master asks.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::{
        sets::{self, MAX_WARNING_BYTES, MAX_WARNINGS},
        v1::{self, set_reading::State},
    },
    features::{FeatureSet, Report, SetState},
    ops::VERSION,
    text,
};

/// The sets of the last report, with their digests. Most sets are the same in the next, and encoding a
/// kernel's config takes milliseconds.
#[derive(Default)]
pub struct LastSets(Vec<(Arc<FeatureSet>, v1::SetRef)>);

impl LastSets {
    fn reference(&self, set: &Arc<FeatureSet>) -> v1::SetRef {
        if let Some((_, known)) = self.0.iter().find(|(last, _)| Arc::ptr_eq(last, set)) {
            return known.clone();
        }
        let encoded = sets::encode(set);
        v1::SetRef {
            digest: sets::digest(&encoded).into(),
            size: encoded.len() as u64,
        }
    }
}

pub struct OutgoingReport {
    pub message: v1::Report,
    /// By digest, each with whether the master has asked for it. They are encoded again on request,
    /// which is rare, and not kept encoded.
    sets: BTreeMap<Vec<u8>, (Arc<FeatureSet>, bool)>,
}

impl OutgoingReport {
    pub fn new(node: &str, report: &Report, last_sets: &mut LastSets) -> Self {
        let (mut sets, earlier) = (BTreeMap::new(), std::mem::take(last_sets));
        let mut refer = |set: Arc<FeatureSet>| {
            let named = earlier.reference(&set);
            last_sets.0.push((set.clone(), named.clone()));
            sets.insert(named.digest.clone(), (set, false));
            named
        };
        let labels = refer(Arc::new(FeatureSet::of_attributes(report.labels.clone())));
        let origins = report.origins.clone().map(&mut refer);
        let states = report.features.iter().map(|(name, set_state)| {
            let state = match set_state {
                SetState::Found(set) => State::Found(refer(set.clone())),
                SetState::Absent => State::Absent(v1::Absent {}),
                SetState::Unknown(reason) => {
                    State::Unknown(text::shorten(reason, MAX_WARNING_BYTES))
                }
            };
            (name.to_owned(), v1::SetReading { state: Some(state) })
        });
        let warnings = report
            .warnings
            .iter()
            .take(MAX_WARNINGS)
            .map(|line| text::shorten(line, MAX_WARNING_BYTES));
        let holds = report.holds.iter().cloned().map(|hold| v1::LabelHold {
            source: hold.source,
            keys: hold.keys,
            reason: hold.reason,
        });
        let message = v1::Report {
            sequence: 0,
            node_name: node.into(),
            worker_version: VERSION.into(),
            labels: Some(labels),
            origins,
            holds: Some(v1::LabelHolds {
                holds: holds.collect(),
            }),
            sets: states.collect(),
            warnings: warnings.collect(),
        };
        Self { message, sets }
    }

    /// Builds an upload of the `missing` sets and of all that were asked for before, since the
    /// master keeps only a node's last upload.
    pub fn upload(&mut self, missing: &[Vec<u8>]) -> v1::UploadRequest {
        for (digest, (_, asked)) in &mut self.sets {
            *asked |= missing.contains(digest);
        }
        let asked = self.sets.values().filter(|(_, asked)| *asked);
        v1::UploadRequest {
            sets: asked.map(|(set, _)| sets::encode(set)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_is_the_same_whichever_came_before_it() {
        let with_flag = |mut report: Report, set, flag: &str| {
            (report.features).insert(set, FeatureSet::of_flags([flag.into()].into()));
            report
        };
        let first = with_flag(with_flag(Report::default(), "kept", "a"), "changed", "b");
        let second = with_flag(first.clone(), "changed", "c");
        let mut last_sets = LastSets::default();
        let before = OutgoingReport::new("n", &first, &mut last_sets).message;
        let after = OutgoingReport::new("n", &second, &mut last_sets).message;
        assert_ne!(before.sets["changed"], after.sets["changed"]);
        assert_eq!(
            after,
            OutgoingReport::new("n", &second, &mut LastSets::default()).message
        );
        assert_eq!(
            last_sets.0.len(),
            3,
            "only the labels and the two sets of the last report are kept"
        );
    }
}
