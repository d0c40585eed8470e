//! Answers `admin nodes` and `admin node`.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::{
    format::{count, quotable, rfc3339},
    holds,
    outages::{Outage, Outages},
    states::{NodeState, STATES, WorkerLink},
};
use crate::{
    api::v1,
    features::{SetState, names},
    master::{
        cache::{NodeInputs, RuleSnapshot, Store},
        config::NodeSelector,
        controllers::node::{
            context::DecisionContext,
            decision::{Decision, decide},
            memory::NodeMemories,
        },
        guards::{
            brake::Brake,
            startup_taint::{self, Awaited},
        },
        jobs::{Job, Jobs},
    },
    rules::{
        filter::ItemKind,
        holds::HoldReason,
        node::{self, ReportSource},
    },
    text,
};

/// Answers questions about single nodes from the store, and changes nothing.
pub struct NodeQueries {
    pub store: Arc<Store>,
    pub jobs: Jobs,
    pub brake: Arc<Brake>,
    pub memories: Arc<NodeMemories>,
    pub outages: Arc<Outages>,
}

impl NodeQueries {
    /// Fails, with a hint at a similar name, unless there is a Node or a worker called `name`.
    pub fn must_exist(&self, name: &str) -> Result<(), Status> {
        let Store { cache, reports } = &*self.store;
        if cache.nodes.get(name).is_some() || reports.has(name) {
            return Ok(());
        }
        let names = self.store.node_names();
        let (hint, name) = (
            names::hint(name, names.iter().map(String::as_str)),
            quotable(name),
        );
        Err(Status::not_found(format!(
            "there is no node \"{name}\"{hint}"
        )))
    }

    /// What an updater would decide now, without counting against the brake. `None` if there is no
    /// Node.
    pub(super) fn preview(
        &self,
        name: &str,
        inputs: &NodeInputs,
        rules: &RuleSnapshot,
    ) -> Option<Decision> {
        let node = inputs.node.as_ref()?;
        let context = DecisionContext {
            cache: &self.store.cache,
            rules,
            counts: &Mutex::new(self.brake.counts.lock().clone()),
            now: Timestamp::now(),
            instant: Instant::now(),
        };
        Some(decide(
            name,
            node,
            inputs,
            self.memories.get(name, node),
            &context,
        ))
    }

    /// One page of the nodes that `request` selects, in name order.
    pub fn list(&self, request: &v1::ListNodesRequest) -> Result<v1::ListNodesResponse, Status> {
        let selector: NodeSelector = request.selector.parse().map_err(Status::invalid_argument)?;
        if let Some(state) = (request.states.iter()).find(|it| !STATES.contains(&it.as_str())) {
            let (typed, hint) = (
                text::escape(&text::shorten(state, 80)),
                names::hint(state, STATES),
            );
            return Err(Status::invalid_argument(format!(
                "there is no state \"{typed}\"{hint}"
            )));
        }
        let no_labels = node::SharedMap::default();
        let outages = self.outages.check();
        let mut found = self.store.node_names().into_iter().filter_map(|name| {
            let inputs = (name > request.after).then(|| self.store.inputs(&name))?;
            let outage = outages.get(&name).map(|found| found.outage);
            let is_asked = |state: NodeState| request.states.iter().any(|it| it == state.name());
            let labels = inputs.node.as_ref().map_or(&no_labels, |node| &node.labels);
            (selector.matches(labels)
                && (request.states.is_empty()
                    || self
                        .states(&name, &inputs, outage)
                        .into_iter()
                        .any(is_asked)))
            .then(|| self.summary(&name, &inputs, outage))
        });
        let limit = Some(request.limit as usize).filter(|&limit| limit > 0);
        let nodes: Vec<_> = found.by_ref().take(limit.unwrap_or(usize::MAX)).collect();
        let next = found.next().and(nodes.last()).map(|last| last.name.clone());
        Ok(v1::ListNodesResponse {
            nodes,
            next: next.unwrap_or_default(),
        })
    }

    /// Every state that applies to the node, in order. There is always at least one.
    fn states(&self, name: &str, inputs: &NodeInputs, outage: Option<Outage>) -> Vec<NodeState> {
        let key_status = self.jobs.queue.key_status(&Job::Node(name.into()));
        let is_held = !self.brake.counts.lock().held_on(name).is_empty();
        let candidates = [
            inputs.node.is_none().then_some(NodeState::Unregistered),
            key_status.failed.then_some(NodeState::Failed),
            inputs
                .report_source()
                .is_none()
                .then_some(NodeState::Silent),
            is_held.then_some(NodeState::Held),
            outage.map(NodeState::Outage),
            key_status.in_flight.then_some(NodeState::Updating),
            key_status.queued.then_some(NodeState::Queued),
        ];
        let mut states: Vec<_> = candidates.into_iter().flatten().collect();
        if states.is_empty() {
            states.push(NodeState::Current);
        }
        states
    }

    /// What keeps the startup taint on the Node, if it has it.
    pub(super) fn startup_wait(&self, name: &str, inputs: &NodeInputs) -> Option<Awaited> {
        startup_taint::key(inputs)?;
        let memory = self.memories.get(name, inputs.node.as_ref()?);
        let awaited = startup_taint::awaited(inputs, memory.holds.iter().map(|(hold, _)| &**hold));
        Some(awaited.unwrap_or_else(|| self.awaited_write(name)))
    }

    /// What a node waits for if only a pending or failed write keeps its startup taint in place.
    pub(super) fn awaited_write(&self, name: &str) -> Awaited {
        Awaited::Labels(
            match self.jobs.queue.key_status(&Job::Node(name.into())).error {
                Some(error) => format!("the last update failed: {error}"),
                None => "a write is due, which a pause or a long queue may hold up".into(),
            },
        )
    }

    /// The node's warnings that can be found without running the rules.
    pub(super) fn cheap_warnings(&self, name: &str, inputs: &NodeInputs) -> Vec<String> {
        let failure = self.failure(&Job::Node(name.into()));
        let mut warnings = Vec::from_iter(failure.map(|error| format!("failed: {error}")));
        warnings.extend(self.worker_warnings(name, inputs));
        warnings
    }

    fn failure(&self, job: &Job) -> Option<String> {
        let key_status = self.jobs.queue.key_status(job);
        key_status.error.filter(|_| key_status.failed)
    }

    fn worker_warnings(&self, name: &str, inputs: &NodeInputs) -> Vec<String> {
        let worker = &inputs.worker;
        let refusal =
            (worker.refusal.iter()).map(|it| format!("its newest report was refused: {it}"));
        let unhealthy = [v1::Hardware::Gpu, v1::Hardware::Rdma]
            .into_iter()
            .flat_map(|it| worker.devices.unhealthy(it));
        let unhealthy =
            unhealthy.map(|(id, reason, _)| format!("{id} is out of service: {reason}"));
        let reported = worker.report.iter().flat_map(|report| &report.warnings);
        let topology = self.failure(&Job::Topology(name.into()));
        let conditions = self.failure(&Job::Conditions(name.into()));
        (refusal.chain(unhealthy))
            .chain(conditions.map(|error| format!("its conditions cannot be written: {error}")))
            .chain(reported.chain(&*worker.topology.warnings).cloned())
            .chain(topology.map(|error| format!("its NodeResourceTopology failed: {error}")))
            .collect()
    }

    fn summary(&self, name: &str, inputs: &NodeInputs, outage: Option<Outage>) -> v1::NodeSummary {
        let key_status = self.jobs.queue.key_status(&Job::Node(name.into()));
        let report_source = inputs.report_source();
        let worker = match report_source {
            _ if inputs.worker.connected => WorkerLink::Connected,
            Some(ReportSource::Worker | ReportSource::WorkerReplacingNfd) => {
                WorkerLink::Disconnected
            }
            Some(ReportSource::NfdWorker) => WorkerLink::Nfd,
            Some(ReportSource::NoWorker) | None => WorkerLink::None,
        };
        v1::NodeSummary {
            name: name.into(),
            state: self.states(name, inputs, outage)[0].name().into(),
            worker: worker.name().into(),
            worker_version: inputs
                .worker
                .report
                .as_ref()
                .map(|report| report.worker_version.clone())
                .unwrap_or_default(),
            reported_at: rfc3339(inputs.worker.reported_at),
            owned_labels: count(self.owned(inputs, ItemKind::Label).len()),
            error: key_status.error.unwrap_or_default(),
        }
    }

    /// The sets that the node's worker found, without those of any NodeFeature.
    pub fn reported_sets(&self, name: &str) -> BTreeMap<String, v1::FeatureSet> {
        let report = self.store.worker(name).report;
        let states = report.iter().flat_map(|report| report.features.iter());
        let found = states.filter_map(|(set, state)| match state {
            SetState::Found(found) => Some((set.into(), found.as_ref().into())),
            SetState::Unknown(_) | SetState::Absent => None,
        });
        found.collect()
    }

    /// All that `admin node` shows.
    pub fn detail(&self, name: &str) -> v1::NodeDetail {
        let inputs = self.store.inputs(name);
        let owned = |kind| self.owned(&inputs, kind).into_iter();
        let mut detail = v1::NodeDetail {
            summary: Some(self.summary(name, &inputs, self.outages.of(name))),
            labels: owned(ItemKind::Label).collect(),
            annotations: owned(ItemKind::Annotation).collect(),
            resources: owned(ItemKind::Resource).collect(),
            taints: owned(ItemKind::Taint)
                .map(|(identity, value)| node::format_taint(&identity, &value))
                .collect(),
            warnings: self.warnings(
                name,
                &inputs,
                self.preview(name, &inputs, &self.store.rules()).as_ref(),
            ),
            topology: inputs.worker.topology.zones(),
            ..v1::NodeDetail::default()
        };
        for (set, state) in inputs.features().unwrap_or_default().iter() {
            match state {
                SetState::Found(found) => {
                    detail.features.insert(set.into(), found.as_ref().into());
                }
                SetState::Unknown(reason) => {
                    detail.unknown.insert(set.into(), reason.clone());
                }
                SetState::Absent => {}
            }
        }
        detail
    }

    /// All of a node's warnings. `decision` is its [`Self::preview`].
    pub(super) fn warnings(
        &self,
        name: &str,
        inputs: &NodeInputs,
        decision: Option<&Decision>,
    ) -> Vec<String> {
        let mut warnings = self.worker_warnings(name, inputs);
        let Some(decision) = decision else {
            let desired = inputs.compute(&self.store.rules());
            warnings.extend(desired.iter().flat_map(|(desired, _)| desired.warnings()));
            return warnings;
        };
        if let Some(key) = startup_taint::key(inputs) {
            let awaited = (decision.awaited.clone()).unwrap_or_else(|| self.awaited_write(name));
            warnings.push(format!(
                "it has the startup taint {key}, and waits for {awaited}"
            ));
        }
        let (comparison, mut explained) = (&decision.comparison, HashSet::new());
        for hold in comparison.holds() {
            warnings.extend(match (&hold.reason, &inputs.untrusted_nfd) {
                (HoldReason::Foreign, _) => None,
                (HoldReason::Silent, Some(key)) => Some(format!(
                    "the Node is left untouched until nodemark's worker reports: under restrictions.denyNodeFeatureLabels, NodeFeature {key} does not count as NFD's worker's, since it is in another namespace"
                )),
                (HoldReason::Silent, None) => Some(format!(
                    "the Node is left untouched until its worker reports; if that is gone for good, run `nodemark admin forget {name}`"
                )),
                (reason, _) => Some(holds::describe(reason, &hold.scope.describe().into_iter().collect())),
            });
            explained.insert(hold.reason.to_string());
        }
        let others = comparison.target.desired.warnings();
        warnings.extend(others.filter(|warning| !explained.contains(warning)));
        warnings
    }

    fn owned(&self, inputs: &NodeInputs, kind: ItemKind) -> Vec<(String, String)> {
        inputs
            .node
            .as_ref()
            .map(|node| self.store.cache.tracking.owned(node, kind))
            .unwrap_or_default()
    }
}
