//! Checks a worker's report against the limits, and turns it into the form that the master stores.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    devices::{MAX_HEALTH_REASON_BYTES, valid_pods},
    sets::SizedSet,
};
use crate::{
    api::{
        sets::{
            Digest, MAX_REPORT_BYTES, MAX_REPORT_ELEMENTS, MAX_REPORT_LABELS, MAX_REPORT_SETS,
            MAX_WARNING_BYTES, MAX_WARNINGS,
        },
        v1::{self, set_reading::State},
    },
    features::{FeatureSet, Features, LabelHold, OriginKind, Packed, SetState},
    text,
};

const MAX_NAME_BYTES: usize = 253;
/// The most GPUs, and the most GPU resources, that are stored for one node.
const MAX_GPUS: usize = 64;
const MAX_GPU_NAME_BYTES: usize = 96;

/// A worker's report, as the master holds it.
#[derive(Debug, PartialEq)]
pub struct StoredReport {
    pub features: Features,
    /// A set whose attributes are the worker's labels.
    pub labels: Arc<FeatureSet>,
    /// Which of the worker's sources gave each label, if the worker says.
    pub origins: Option<Arc<FeatureSet>>,
    pub holds: Vec<LabelHold>,
    /// The machine's boot ID when it reported.
    pub boot_id: Option<String>,
    pub warnings: Vec<String>,
    pub worker_version: String,
}

impl StoredReport {
    /// Whether a Node would be the same under both. Warnings and the version make no difference.
    pub fn has_same_effect(&self, other: &Self) -> bool {
        (&self.features, &self.labels, &self.origins)
            == (&other.features, &other.labels, &other.origins)
            && (&self.holds, &self.boot_id) == (&other.holds, &other.boot_id)
    }
}

/// Why a report is not accepted.
#[derive(Debug, PartialEq)]
pub enum ReportRejection {
    /// The worker must first upload these sets.
    Missing(Vec<Digest>),
    /// The report is invalid or too large, for this reason.
    Refused(String),
}

/// Checks `report`, and resolves the sets that it names. `find` looks up a set by its digest.
pub fn admit(
    report: v1::Report,
    boot_id: Option<String>,
    find: impl Fn(&Digest) -> Option<SizedSet>,
) -> Result<StoredReport, ReportRejection> {
    let sets = report.sets.len() + usize::from(report.origins.is_some());
    check_limit("feature sets", sets, MAX_REPORT_SETS)?;
    let mut resolver = SetResolver::default();
    let labels = report
        .labels
        .ok_or_else(|| ReportRejection::Refused("the report names no set of labels".into()))?;
    let labels = resolver.resolve(&labels, &find)?;
    let origins = report.origins.map(|named| resolver.resolve(&named, &find));
    let origins = origins.transpose()?.flatten();

    let mut features = Vec::new();
    for (name, reported) in report.sets {
        check_limit("bytes in the name of a set", name.len(), MAX_NAME_BYTES)?;
        let state = match reported.state {
            Some(State::Found(set)) => resolver.resolve(&set, &find)?.map(SetState::Found),
            Some(State::Absent(_)) => None,
            Some(State::Unknown(reason)) => Some(SetState::Unknown(showable(&reason))),
            None => Some(SetState::Unknown(
                "the worker sent a state that this master does not know".into(),
            )),
        };
        if let Some(state) = state {
            features.push((name, state));
        }
    }

    check_limit("bytes", resolver.bytes, MAX_REPORT_BYTES)?;
    check_limit("elements", resolver.elements, MAX_REPORT_ELEMENTS)?;
    let Some(labels) = labels.filter(|_| resolver.missing.is_empty()) else {
        return Err(ReportRejection::Missing(resolver.missing));
    };
    check_limit(
        "labels",
        labels.attributes.as_ref().map_or(0, Packed::len),
        MAX_REPORT_LABELS,
    )?;
    let features: Features = features.into_iter().collect();
    Ok(StoredReport {
        holds: match report.holds {
            Some(reported) => {
                LabelHold::bounded(reported.holds.into_iter().map(label_hold).collect())
            }
            None if origins.is_some() => assumed_holds(&features),
            None => Vec::new(),
        },
        boot_id,
        features,
        labels,
        origins,
        warnings: report
            .warnings
            .iter()
            .take(MAX_WARNINGS)
            .map(|line| showable(line))
            .collect(),
        worker_version: text::shorten(&showable(&report.worker_version), 64),
    })
}

fn label_hold(reported: v1::LabelHold) -> LabelHold {
    LabelHold {
        source: reported.source,
        keys: reported.keys,
        reason: reported.reason,
    }
}

/// The holds for a worker that is too old to report any. If a set is unknown, that worker may have
/// skipped any of its own rules, so all their labels are held.
fn assumed_holds(features: &Features) -> Vec<LabelHold> {
    let hold = |(set, _)| LabelHold {
        source: OriginKind::WorkerRule.any(),
        keys: vec!["*".into()],
        reason: showable(&format!(
            "the worker's own rules may read {set}, which is unknown"
        )),
    };
    features.unknown().take(1).map(hold).collect()
}

/// Cuts a worker's list of GPUs to the limits, and escapes its text.
pub fn bounded_gpus(list: v1::GpuList) -> v1::GpuList {
    let gpu = |gpu: &v1::GpuState| v1::GpuState {
        uuid: text::showable(&gpu.uuid, MAX_GPU_NAME_BYTES),
        model: text::showable(&gpu.model, MAX_GPU_NAME_BYTES),
        ailment: text::showable(&gpu.ailment, MAX_HEALTH_REASON_BYTES),
        last_fault: text::showable(&gpu.last_fault, MAX_HEALTH_REASON_BYTES),
        holders: valid_pods(&gpu.holders),
        ..*gpu
    };
    let bounded = |resources: BTreeMap<String, u32>| {
        let first = resources.into_iter().take(MAX_GPUS);
        first
            .map(|(name, count)| (text::showable(&name, MAX_GPU_NAME_BYTES), count))
            .collect()
    };
    let difference = |it: &v1::SliceDifference| v1::SliceDifference {
        device: text::showable(&it.device, MAX_GPU_NAME_BYTES),
        before: text::showable(&it.before, MAX_HEALTH_REASON_BYTES),
        after: text::showable(&it.after, MAX_HEALTH_REASON_BYTES),
    };
    v1::GpuList {
        gpus: list.gpus.iter().take(MAX_GPUS).map(gpu).collect(),
        resources: bounded(list.resources),
        held_config: list.held_config.map(|it| v1::HeldConfig {
            resources: bounded(it.resources),
        }),
        dra: list.dra.map(|it| v1::DraState {
            driver: text::showable(&it.driver, MAX_GPU_NAME_BYTES),
            differences: it
                .differences
                .iter()
                .take(MAX_GPUS)
                .map(difference)
                .collect(),
            ..it
        }),
        ..list
    }
}

/// Looks up the sets that a report names, adds up their sizes, and notes which are missing.
#[derive(Default)]
struct SetResolver {
    bytes: usize,
    elements: usize,
    missing: Vec<Digest>,
}

impl SetResolver {
    fn resolve(
        &mut self,
        named: &v1::SetRef,
        find: impl Fn(&Digest) -> Option<SizedSet>,
    ) -> Result<Option<Arc<FeatureSet>>, ReportRejection> {
        let digest = Digest::try_from(named.digest.as_slice()).map_err(|_| {
            ReportRejection::Refused("a digest is not the 32 bytes of a SHA-256".into())
        })?;
        let found = find(&digest);
        // The size that the worker claims counts only until the set has been uploaded.
        let claimed = (usize::try_from(named.size).unwrap_or(usize::MAX), 0);
        let (bytes, elements) = found
            .as_ref()
            .map_or(claimed, |found| (found.bytes, found.elements));
        self.bytes = self.bytes.saturating_add(bytes);
        self.elements = self.elements.saturating_add(elements);
        if found.is_none() && !self.missing.contains(&digest) {
            self.missing.push(digest);
        }
        Ok(found.map(|found| found.set))
    }
}

fn check_limit(what: &str, count: usize, limit: usize) -> Result<(), ReportRejection> {
    if count > limit {
        return Err(ReportRejection::Refused(format!(
            "the report has {count} {what}; the limit is {limit}"
        )));
    }
    Ok(())
}

/// Escapes a worker's text, and cuts it to the length of a warning.
pub fn showable(line: &str) -> String {
    text::showable(line, MAX_WARNING_BYTES)
}
