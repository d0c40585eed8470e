//! Brings one Node up to date.

pub mod causes;
pub mod context;
pub mod decision;
pub mod evaluator;
mod exemptions;
pub mod memory;
mod rival;
#[cfg(test)]
mod tests;
mod warnings;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::time::Instant;
use tracing::info;

use self::{
    causes::{CausedChange, Rollouts},
    context::DecisionContext,
    decision::{Decision, decide_from},
    evaluator::{Evaluated, Evaluator},
    memory::NodeMemories,
    warnings::NodeWarnings,
};
use crate::{
    api::cluster::CallError,
    master::{
        cache::{NodeObject, RuleSnapshot, Store, StoredReport},
        events::Events,
        guards::{
            brake::Brake,
            forgotten::ForgottenWorkers,
            gate::{Gate, WritePermit},
            startup_taint,
        },
        jobs::{Job, Jobs},
        metrics::MasterMetrics,
        state::STATE_OBJECT,
    },
    queue::{Priority, UpdateResult, WriteThrottle},
    rules::{
        holds::HoldReason,
        node::{self, NodeView, Patch, ReportSource},
        provenance::Provenance,
    },
    text,
};

/// A patch that has waited longer than this for the rate limit is computed again, even if its node has
/// not been queued meanwhile. A new DaemonSet queues no node, but matters to the brake.
const MAX_PATCH_AGE: Duration = Duration::from_millis(250);
/// The most writes in one update: one for each endpoint, and one to remove the startup taint.
const MAX_WRITES: usize = 3;

/// Patches a Node until it has what its inputs ask for.
pub struct NodeController {
    pub evaluator: Arc<Evaluator>,
    pub client: Client,
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub brake: Arc<Brake>,
    pub forgotten: Arc<ForgottenWorkers>,
    pub memories: Arc<NodeMemories>,
    pub jobs: Jobs,
    pub events: Arc<Events>,
    pub rollouts: Arc<Rollouts>,
    pub metrics: Arc<MasterMetrics>,
}

/// A decision, with the facts about its inputs that are needed after its patch has been written.
struct PlannedUpdate {
    decision: Decision,
    /// The version of the Node that the decision is about.
    version: String,
    report: Option<Arc<StoredReport>>,
    rules: RuleSnapshot,
    /// Which inputs gave the keys that the Node has.
    past_provenance: Arc<Provenance>,
    has_startup_taint: bool,
    is_first_labelling: bool,
}

impl NodeController {
    /// Writes all that is due on the Node `name`, which may be nothing.
    pub async fn update(
        self: &Arc<Self>,
        name: &str,
        throttle: &WriteThrottle,
    ) -> Result<(), UpdateResult> {
        let job = Job::Node(name.into());
        // The loop need not catch inputs that change while it runs, since those queue the node
        // again.
        for _ in 0..MAX_WRITES {
            let Some(mut planned) = self.plan_update(name, throttle).await? else {
                return self.finish_forgetting(name).await;
            };
            if planned.decision.patch.is_none() {
                return self.finish(name, &planned).await;
            }
            let wait_began = Instant::now();
            let permit = self.gate.permit(&job, throttle).await?;
            let mut is_stale =
                wait_began.elapsed() > MAX_PATCH_AGE || !self.jobs.queue.has_same_inputs(&job);
            while is_stale || self.store_brake(&planned).await? {
                let Some(newer) = self.plan_update(name, throttle).await? else {
                    return Ok(());
                };
                let is_counted =
                    !is_stale && newer.decision.brake_revision <= planned.decision.brake_revision;
                (planned, is_stale) = (newer, false);
                if is_counted {
                    break;
                }
            }
            let Some(patch) = &planned.decision.patch else {
                return self.finish(name, &planned).await;
            };

            let cache = &self.store.cache;
            let written = self.write(name, &planned.version, patch, permit).await?;
            self.record_write(name, &written.version, patch, &planned);
            let rest = node::diff(
                &written,
                &planned.decision.comparison.target,
                &cache.tracking,
            );
            if let Some(rest) = rest.as_ref().filter(|rest| rest.endpoint == patch.endpoint) {
                return Err(UpdateResult::error(format!(
                    "an admission webhook or policy undid part of the patch: {}",
                    summarize(rest)
                )));
            }
            self.memories.edit(name, |memory| {
                // A node's first labels are not recorded for the backoff. Nobody can have undone
                // them yet, and in a new cluster they would take a lot of memory.
                for change in patch.changes.iter().filter(|_| !planned.is_first_labelling) {
                    memory.writes.record(change, Instant::now());
                }
                if rest.is_none() {
                    memory.settle(&planned.decision.comparison, planned.report.clone());
                }
            });
            if rest.is_none() && !planned.has_startup_taint {
                return self.finish(name, &planned).await;
            }
        }
        Ok(())
    }

    /// Sends `patch`, which is based on this `version` of the Node, and caches the answer.
    async fn write(
        &self,
        name: &str,
        version: &str,
        patch: &Patch,
        permit: WritePermit<'_>,
    ) -> Result<Arc<NodeView>, CallError> {
        let nodes = &self.store.cache.nodes;
        let (resource, request) = NodeObject::patch_request(name, patch.endpoint, &patch.body);
        let pending = nodes.begin_write(name, version);
        let reply = permit.write::<NodeObject>(resource, request).await;
        let written = reply.map(|node| nodes.apply_patch_reply(name, nodes.view_of(&node)));
        drop(pending);
        // The change that was taken for this patch may be someone else's.
        if written.is_err() && nodes.get(name).is_some_and(|it| it.version != version) {
            self.jobs.add(Job::Node(name.into()), Priority::High);
        }
        written
    }

    /// Tells the log, the history and the rules' Events why the write that led to `version` was made.
    fn record_write(&self, name: &str, version: &str, patch: &Patch, planned: &PlannedUpdate) {
        let now = &planned.decision.comparison.target.desired.provenance;
        let changes = patch.changes.iter().filter(|_| !patch.is_bookkeeping);
        let changes: Vec<_> = changes
            .map(|it| CausedChange::new(it, now, &planned.past_provenance, &planned.rules))
            .collect();
        info!(
            node = name,
            changes = summarize(patch),
            causes = causes::describe(&changes),
            "updated"
        );
        let by_key: HashMap<_, _> = changes
            .iter()
            .map(|it| ((it.change.kind, it.change.key.as_str()), &it.cause))
            .collect();
        let history = &self.store.cache.nodes.history;
        history.attribute(name, version, |kind, key| {
            by_key.get(&(kind, key)).map(|&cause| cause.clone())
        });
        if !planned.is_first_labelling {
            self.rollouts.record(name, &changes);
        }
    }

    /// Decides, and also warns of each key that has become contested, with the name of the other
    /// writer. `None` if there is no Node.
    async fn plan_update(
        self: &Arc<Self>,
        name: &str,
        throttle: &WriteThrottle,
    ) -> Result<Option<PlannedUpdate>, UpdateResult> {
        let decide = || {
            let (controller, node) = (self.clone(), name.to_owned());
            (self.evaluator).run(name, throttle, move |it| controller.decide(&node, it))
        };
        let Some(planned) = decide().await? else {
            return Ok(None);
        };
        let subject = self.store.cache.node_subject(name);
        let mut has_new_rival = false;
        for contested in planned.decision.contested.iter().filter(|it| it.is_new) {
            let (kind, key, mut reason) =
                (contested.kind, &contested.key, contested.reason.clone());
            if let HoldReason::Rival(rival) = &mut reason {
                *rival = rival::describe(&self.client, name, kind, key).await;
                (self.memories).edit(name, |it| it.writes.name_rival(kind, key, rival.clone()));
                has_new_rival = true;
            }
            let message = format!("{} {key}: {reason}", kind.name());
            (self.events).warn_once(&subject, "KeyContested", &message, &message);
        }
        if has_new_rival {
            decide().await
        } else {
            Ok(Some(planned))
        }
    }

    /// Decides, and acts on all of the decision except its patch: it warns, updates the node's
    /// memory, and sets a timer for any backoff. `None` if there is no Node.
    fn decide(&self, name: &str, evaluated: Evaluated) -> Option<PlannedUpdate> {
        let Evaluated {
            inputs,
            rules,
            computed,
        } = evaluated;
        let cache = &self.store.cache;
        let Some(node) = &inputs.node else {
            self.memories.remove(name);
            self.brake.counts.lock().reset_node(name, &[].into());
            return None;
        };
        let context = DecisionContext {
            cache,
            rules: &rules,
            counts: &self.brake.counts,
            now: Timestamp::now(),
            instant: Instant::now(),
        };
        let memory = self.memories.get(name, node);
        let mut decision = decide_from(computed, name, node, &inputs, memory, &context);
        let warnings = NodeWarnings {
            events: &self.events,
            metrics: &self.metrics,
            node: &cache.node_subject(name),
        };
        warnings.warn_of_output(&decision, &inputs, &rules);
        warnings.warn_of_brake(&decision);

        let mut memory = decision.take_memory(&inputs);
        let is_first_labelling = memory.settled_report.is_none()
            && inputs.worker.report.is_some()
            && !inputs.history.had_worker;
        let has_timer = |until| {
            memory
                .requeue_at
                .is_some_and(|at| context.instant < at && at <= until)
        };
        let until = decision.contested.iter().map(|it| it.until).min();
        if let Some(until) = until.filter(|&until| !has_timer(until)) {
            memory.requeue_at = Some(until);
            self.jobs.add_at(Job::Node(name.into()), until);
        }
        let past_provenance = memory.past_provenance.clone();
        self.memories.put(name, memory);
        Some(PlannedUpdate {
            decision,
            version: node.version.clone(),
            has_startup_taint: startup_taint::key(&inputs).is_some(),
            is_first_labelling,
            report: inputs.worker.report,
            rules,
            past_provenance,
        })
    }

    /// Stores the brake's counts as far as `planned` needs. Returns whether that meant waiting.
    async fn store_brake(&self, planned: &PlannedUpdate) -> Result<bool, UpdateResult> {
        let stored = self.brake.store(planned.decision.brake_revision).await;
        stored.map_err(|error| store_error("the brake cannot count the change", &error))
    }

    /// Ends an update that has nothing left to write.
    async fn finish(&self, name: &str, planned: &PlannedUpdate) -> Result<(), UpdateResult> {
        let comparison = &planned.decision.comparison;
        let is_incomplete = (comparison.holds().iter()).any(|hold| hold.reason.awaits_input());
        let report_source = comparison.target.report_source;
        if !planned.has_startup_taint && !is_incomplete && report_source != ReportSource::NoWorker {
            self.gate.mark_node_labelled(name);
        }
        if !comparison.is_silent() && planned.report.is_none() {
            self.finish_forgetting(name).await?;
        }
        Ok(())
    }

    async fn finish_forgetting(&self, name: &str) -> Result<(), UpdateResult> {
        let cleared = self.forgotten.clear(name).await;
        cleared
            .map_err(|error| store_error("cannot clear the record of `admin forget`", &error))?;
        self.store.reports.finish_forgetting(name);
        Ok(())
    }
}

fn store_error(what: &str, error: &CallError) -> UpdateResult {
    UpdateResult::error(format!("{what} in ConfigMap {STATE_OBJECT}: {error}"))
}

/// Lists a patch's keys for the log. Removals come first, since the line may be cut and they are
/// what a reader will look for.
fn summarize(patch: &Patch) -> String {
    if patch.is_bookkeeping {
        return "only the tracking annotations".into();
    }
    let mut changes: Vec<_> = patch.changes.iter().collect();
    changes.sort_by_key(|change| change.after.is_some());
    let sign = |is_set| if is_set { '+' } else { '-' };
    let lines = (changes.iter()).map(|it| format!("{}{}", sign(it.after.is_some()), it.key));
    text::showable(&lines.collect::<Vec<_>>().join(" "), 1024)
}
