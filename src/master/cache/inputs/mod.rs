//! Gathers what is known of one node, and decides whose report counts for it.

mod deleted_objects;
mod evaluation;
mod node_labels;
mod shadow;
mod sources;

use std::{collections::BTreeSet, sync::Arc};

use kube::core::SelectorExt;
use tokio_util::sync::CancellationToken;

pub use self::shadow::{GPU_RESOURCES, is_difference};
use super::{
    admission::StoredReport,
    cluster::Cache,
    objects::{FeatureAuthor, FeatureRow, RuleRow},
    reports::{Reports, WorkerState},
    retained::RetainedRows,
};
use crate::{
    api::nfd::GFD_PREFIX,
    features::{Attributes, Features, GPU_FEATURE_SET, Packed},
    master::{config::Settings, key::ObjectKey},
    rules::{
        desired::{self, Contribution, Desired},
        holds::{Hold, HoldReason, HoldScope},
        node::{NodeView, ReportSource, WorkerHistory},
        provenance::{Input, Rank},
    },
};

/// The cache, and what workers have reported to this leader.
pub struct Store {
    pub cache: Arc<Cache>,
    pub reports: Reports,
}

/// The rules at one moment, and the holds that are the same on every node.
#[derive(Clone, Default)]
pub struct RuleSnapshot {
    /// The NodeFeatureRules, in the order in which they run.
    pub rows: Vec<Arc<RuleRow>>,
    /// Those of `rows` that have been deleted, and so only keep what they gave.
    pub deleted: BTreeSet<ObjectKey>,
    pub holds: Vec<Hold>,
    /// Once this is cancelled, no further object runs, and any result must be discarded.
    pub cancel: Option<CancellationToken>,
}

impl RuleSnapshot {
    /// The NodeFeatureRule of this name.
    pub fn row(&self, name: &str) -> Option<&RuleRow> {
        let found = self.rows.binary_search_by(|row| row.rules.name().cmp(name));
        Some(&self.rows[found.ok()?])
    }
}

/// One node's inputs at one moment.
#[derive(Clone)]
pub struct NodeInputs {
    pub node: Option<Arc<NodeView>>,
    pub worker: WorkerState,
    pub history: WorkerHistory,
    pub settings: Arc<Settings>,
    /// The NodeFeature of an NFD worker.
    nfd: Option<Arc<FeatureRow>>,
    /// A NodeFeature that claims to be an NFD worker's, but is in a namespace that is not trusted.
    pub untrusted_nfd: Option<ObjectKey>,
    /// The NodeFeatures of third parties, in the order in which they apply.
    third_party: Vec<Arc<FeatureRow>>,
    /// The node's NodeFeatures that have been deleted, and so only keep what they gave.
    deleted: BTreeSet<ObjectKey>,
    /// How many of `third_party` apply before the worker's report.
    report_position: usize,
    cache: Arc<Cache>,
}

impl Store {
    pub fn new(cache: Arc<Cache>) -> Self {
        Self {
            cache,
            reports: Reports::default(),
        }
    }

    pub fn rules(&self) -> RuleSnapshot {
        self.rules_assuming_known(&BTreeSet::new())
    }

    /// As [`Self::rules`], but a missing NodeFeatureRule in `assumed_known` causes no hold.
    pub fn rules_assuming_known(&self, assumed_known: &BTreeSet<ObjectKey>) -> RuleSnapshot {
        let (RetainedRows { rows, deleted }, mut holds) = self.cache.rules.snapshot(assumed_known);
        holds.extend(self.cache.features.holds());
        RuleSnapshot {
            rows,
            deleted,
            holds,
            cancel: None,
        }
    }

    /// Every Node, and every node that has only a worker.
    pub fn node_names(&self) -> BTreeSet<String> {
        let nodes = self.cache.nodes.names().into_iter();
        nodes.chain(self.reports.names()).collect()
    }

    pub fn worker(&self, name: &str) -> WorkerState {
        (self.reports).worker(name, self.cache.nodes.get(name).as_deref())
    }

    pub fn inputs(&self, name: &str) -> NodeInputs {
        self.inputs_under(name, self.cache.settings(), &BTreeSet::new())
    }

    /// As [`Self::inputs`], under other `settings`, and as if the NodeFeatures in `left_out` were gone.
    pub fn inputs_under(
        &self,
        name: &str,
        settings: Arc<Settings>,
        left_out: &BTreeSet<ObjectKey>,
    ) -> NodeInputs {
        let cache = &self.cache;
        let node = cache.nodes.get(name);
        let worker = self.reports.worker(name, node.as_deref());
        let RetainedRows {
            mut rows,
            mut deleted,
        } = cache.features.for_node(name);
        rows.retain(|row| {
            let key = &row.subject.key;
            row.author != FeatureAuthor::HandBack
                && !left_out.contains(key)
                && self.selects(&settings, key)
        });
        if (worker.report.as_ref())
            .is_some_and(|report| report.features.get(GPU_FEATURE_SET).is_some())
        {
            rows.retain(|row| row.subject.key.name.strip_prefix(GFD_PREFIX) != Some(name));
        }
        deleted.retain(|key| rows.iter().any(|row| row.subject.key == *key));
        let is_local = |row: &FeatureRow| row.subject.key.namespace == cache.namespace;
        rows.sort_by_key(|row| !is_local(row));
        let (nfd, third_party): (Vec<_>, Vec<_>) =
            (rows.into_iter()).partition(|row| row.author == FeatureAuthor::NfdWorker);
        // If labels from other namespaces are denied, an object there is not trusted as NFD's
        // worker's either. Among the trusted ones, the newest belongs to the installation that
        // still runs.
        let (trusted, untrusted): (Vec<_>, Vec<_>) = nfd
            .into_iter()
            .partition(|row| is_local(row) || !settings.deny_feature_labels);
        NodeInputs {
            history: (node.as_ref().map(|node| cache.tracking.history(node))).unwrap_or_default(),
            node,
            worker,
            nfd: trusted.into_iter().max_by_key(|row| row.created),
            untrusted_nfd: untrusted.last().map(|row| row.subject.key.clone()),
            // The report sorts where an NFD worker's object would: in the master's namespace, under
            // the node's name.
            report_position: third_party
                .partition_point(|row| is_local(row) && row.subject.key.name.as_str() < name),
            third_party,
            deleted,
            settings,
            cache: cache.clone(),
        }
    }

    /// Whether NodeFeatures in the namespace of `key` count.
    fn selects(&self, settings: &Settings, key: &ObjectKey) -> bool {
        settings.feature_namespaces.as_ref().is_none_or(|selector| {
            let labels = self.cache.namespaces.get(&key.namespace.as_str().into());
            labels.is_some_and(|labels| selector.matches(&labels.0))
        })
    }
}

impl NodeInputs {
    /// Whose report counts for the node. `None` if the node is silent: it has had a worker, and the
    /// master has no report from it.
    pub fn report_source(&self) -> Option<ReportSource> {
        let history = if self.worker.forgotten {
            WorkerHistory::default()
        } else {
            self.history
        };
        match (&self.worker.report, &self.nfd) {
            (Some(_), _) => Some(ReportSource::Worker),
            (None, _) if history.taken_over => None,
            (None, Some(_)) => Some(ReportSource::NfdWorker),
            (None, None) if history.had_worker => None,
            (None, None) => Some(ReportSource::NoWorker),
        }
    }

    /// What the Node should be, and whose report that rests on; `None` if the node is silent.
    pub fn compute(&self, rules: &RuleSnapshot) -> Option<(Desired, ReportSource)> {
        let report_source = self.report_source()?;
        let desired = self.desired_with(self.worker.report.as_deref(), rules);
        // Record that our worker has replaced NFD's. Otherwise a restarted master, which sees NFD's
        // object before our worker reports, would write that object's outdated labels.
        let overrules_nfd = report_source == ReportSource::Worker
            && self.nfd.is_some()
            && (self.history.taken_over
                || !desired.has_same_output(&self.desired_with(None, rules)));
        Some((
            desired,
            if overrules_nfd {
                ReportSource::WorkerReplacingNfd
            } else {
                report_source
            },
        ))
    }

    /// What the Node should be if its worker had sent `report`.
    pub fn desired_with(&self, report: Option<&StoredReport>, rules: &RuleSnapshot) -> Desired {
        let nfd = self.nfd.iter().filter(|_| report.is_none());
        let unreadable: Vec<_> = (self.third_party.iter().chain(nfd))
            .filter(|row| row.error.is_some())
            .collect();
        let why = |row: &FeatureRow| format!("NodeFeature {} cannot be read", row.subject.key);
        let unknown_sets;
        let mut contributions = self.contributions(report);
        if let Some(row) = unreadable.first() {
            // Such an object may have any set, so every set that a rule reads is unknown.
            let read = rules.rows.iter().flat_map(|it| it.rules.sets());
            unknown_sets = Features::all_unknown(read.map(|(set, _)| set), &why(row));
            contributions.push(Contribution {
                input: Input::NodeFeature(row.subject.key.to_string()),
                ..Contribution::new(&unknown_sets, None)
            });
        }
        let mut desired = self.evaluate_with_labels(contributions, rules);
        desired.holds.splice(..0, rules.holds.iter().cloned());
        for row in unreadable {
            let scopes = [
                HoldScope::Removals,
                HoldScope::any_output(row.input(), Rank::MAX),
            ];
            desired.holds.extend(scopes.map(|scope| Hold {
                scope,
                reason: HoldReason::UnknownObjects(why(row)),
            }));
        }
        desired
    }

    /// The sets that rules see; `None` if the node has neither a report nor a NodeFeature.
    pub fn features(&self) -> Option<Features> {
        let contributions = self.contributions(self.worker.report.as_deref());
        (!contributions.is_empty()).then(|| desired::merged_features(&contributions))
    }

    /// As [`Self::features`], without those of third parties' NodeFeatures.
    pub fn worker_features(&self) -> Features {
        let mut contributions = self.contributions(self.worker.report.as_deref());
        contributions.retain(|it| it.input.is_in_worker());
        desired::merged_features(&contributions)
    }

    /// Calls `visit` with the sets of the report and of each NodeFeature, without merging them.
    pub fn for_each_features(&self, mut visit: impl FnMut(&Features)) {
        let contributions = self.contributions(self.worker.report.as_deref());
        for contribution in contributions {
            visit(contribution.features);
        }
    }

    /// The labels that the report and the NodeFeatures ask for, as they are written.
    pub fn asked_labels(&self) -> Attributes {
        let contributions = self.contributions(self.worker.report.as_deref());
        contributions
            .iter()
            .filter_map(|it| it.labels)
            .flat_map(Packed::unpack)
            .collect()
    }

    /// Whether one of its NodeFeatures cannot be decoded.
    pub fn has_unreadable_object(&self) -> bool {
        (self.third_party.iter().chain(&self.nfd)).any(|row| row.error.is_some())
    }

    /// The third party's NodeFeature that `input` refers to, if any.
    pub fn node_feature(&self, input: &Input) -> Option<&FeatureRow> {
        let mut rows = self.third_party.iter().map(Arc::as_ref);
        rows.find(|row| row.input() == *input)
    }

    /// The node's inputs, in the order in which they apply. Without a `report`, the NodeFeature of
    /// an NFD worker takes its place.
    fn contributions<'a>(&'a self, report: Option<&'a StoredReport>) -> Vec<Contribution<'a>> {
        let of_object = |row: &'a Arc<FeatureRow>, has_labels: bool| Contribution {
            input: row.input(),
            ..Contribution::new(&row.features, has_labels.then_some(&row.labels))
        };
        let of_report = |report: &'a StoredReport| Contribution {
            origins: report.origins.as_deref(),
            holds: &report.holds,
            ..Contribution::new(&report.features, report.labels.attributes.as_ref())
        };
        let has_labels = !self.settings.deny_feature_labels;
        let mut all: Vec<_> = self
            .third_party
            .iter()
            .map(|it| of_object(it, has_labels))
            .collect();
        let nfd = self.nfd.as_ref().filter(|_| self.report_source().is_some());
        if let Some(own) = report.map(of_report).or(nfd.map(|it| of_object(it, true))) {
            all.insert(self.report_position, own);
        }
        all
    }
}
