//! Brings one Node up to date.

pub mod context;
pub mod decision;
mod exemptions;
pub mod memory;
mod rival;
mod warnings;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::time::{Instant, sleep_until};
use tracing::info;

use self::{
    context::Context,
    decision::{Decision, decide},
    memory::NodeMemories,
    warnings::Warnings,
};
use crate::{
    api::cluster::CallError,
    master::{
        cache::{NodeObject, Store, StoredReport},
        events::Events,
        guards::{brake::Brake, forgotten::Forgotten, gate::Gate, startup_taint},
        jobs::{Job, Jobs},
        metrics::MasterMetrics,
        state::STATE_OBJECT,
    },
    queue::{Priority, UpdateResult, WriteThrottle},
    rules::{
        holds::HoldReason,
        node::{self, Patch, ReportSource},
    },
    text,
};

/// A patch that has waited longer than this for the rate limit is computed again.
const FRESH: Duration = Duration::from_millis(1);
/// One for each endpoint, and one for the startup taint.
const MAX_WRITES: usize = 3;

pub struct NodeController {
    pub client: Client,
    pub store: Arc<Store>,
    pub gate: Arc<Gate>,
    pub brake: Arc<Brake>,
    pub forgotten: Arc<Forgotten>,
    pub memories: Arc<NodeMemories>,
    pub jobs: Jobs,
    pub events: Arc<Events>,
    pub metrics: Arc<MasterMetrics>,
}

/// A decision, and what must be known of its inputs once it has been written.
struct Step {
    decision: Decision,
    report: Option<Arc<StoredReport>>,
    has_startup_taint: bool,
    is_first_labelling: bool,
}

impl NodeController {
    pub async fn update(&self, name: &str, throttle: &WriteThrottle) -> Result<(), UpdateResult> {
        let job = Job::Node(name.into());
        // Inputs that change meanwhile have queued the node again.
        for _ in 0..MAX_WRITES {
            let Some(mut step) = self.next_step(name).await else {
                return self.finish_forgetting(name).await;
            };
            if step.decision.patch.is_none() {
                return self.finish(name, &step).await;
            }
            let asked = Instant::now();
            let permit = self.gate.permit(&job, throttle).await?;
            let mut is_stale = asked.elapsed() > FRESH;
            while is_stale || self.store_brake(&step).await? {
                let Some(newer) = self.next_step(name).await else {
                    return Ok(());
                };
                let is_counted = !is_stale && newer.decision.counted <= step.decision.counted;
                (step, is_stale) = (newer, false);
                if is_counted {
                    break;
                }
            }
            let Some(patch) = &step.decision.patch else {
                return self.finish(name, &step).await;
            };

            let (resource, request) = NodeObject::patch_request(name, patch);
            let written: NodeObject = permit.write(resource, request).await?;
            let cache = &self.store.cache;
            let written = cache.nodes.advance(name, written.into_view());
            info!(node = name, changes = summarize(patch), "updated");
            let rest = node::diff(&written, &step.decision.comparison.target, &cache.tracking);
            if let Some(rest) = rest.as_ref().filter(|rest| rest.endpoint == patch.endpoint) {
                return Err(UpdateResult::error(format!(
                    "an admission webhook or policy undid part of the patch: {}",
                    summarize(rest)
                )));
            }
            self.memories.edit(name, |memory| {
                // Nobody has had anything to undo yet, and a new cluster would fill the memory.
                for change in patch.changes.iter().filter(|_| !step.is_first_labelling) {
                    memory.writes.record(change, Instant::now());
                }
                if rest.is_none() {
                    memory.settle(&step.decision.comparison, step.report.clone());
                }
            });
            if rest.is_none() && !step.has_startup_taint {
                return self.finish(name, &step).await;
            }
        }
        Ok(())
    }

    /// Decides, and acts on all of the decision but its patch. `None` if there is no Node.
    async fn next_step(&self, name: &str) -> Option<Step> {
        let step = self.decide(name)?;
        let subject = self.store.cache.node_subject(name);
        let mut has_new_rival = false;
        for contested in step.decision.contested.iter().filter(|it| it.is_new) {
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
            self.decide(name)
        } else {
            Some(step)
        }
    }

    fn decide(&self, name: &str) -> Option<Step> {
        let (cache, inputs, rules) = (
            &self.store.cache,
            self.store.inputs(name),
            self.store.rules(),
        );
        let Some(node) = &inputs.node else {
            self.memories.remove(name);
            self.brake.counts.lock().review(name, &[].into());
            return None;
        };
        let context = Context {
            cache,
            rules: &rules,
            counts: &self.brake.counts,
            now: Timestamp::now(),
            instant: Instant::now(),
        };
        let mut decision = decide(name, node, &inputs, self.memories.get(name, node), &context);
        let warnings = Warnings {
            events: &self.events,
            metrics: &self.metrics,
            node: &cache.node_subject(name),
        };
        warnings.of_output(&decision, &inputs, &rules);
        warnings.of_brake(&decision);

        let mut memory = std::mem::take(&mut decision.memory);
        let is_first_labelling = memory.settled_report.is_none()
            && inputs.worker.report.is_some()
            && !inputs.history.had_worker;
        let is_set = |until| {
            memory
                .wakes_at
                .is_some_and(|at| context.instant < at && at <= until)
        };
        let until = decision.contested.iter().map(|it| it.until).min();
        if let Some(until) = until.filter(|&until| !is_set(until)) {
            memory.wakes_at = Some(until);
            self.requeue_at(name, until);
        }
        self.memories.put(name, memory);
        Some(Step {
            decision,
            has_startup_taint: startup_taint::key(&inputs).is_some(),
            is_first_labelling,
            report: inputs.worker.report,
        })
    }

    fn requeue_at(&self, name: &str, time: Instant) {
        let (queue, job) = (Arc::downgrade(&self.jobs.queue), Job::Node(name.into()));
        tokio::spawn(async move {
            sleep_until(time).await;
            if let Some(queue) = queue.upgrade() {
                queue.add(job, Priority::High);
            }
        });
    }

    /// Returns whether it had to wait.
    async fn store_brake(&self, step: &Step) -> Result<bool, UpdateResult> {
        let stored = self.brake.store(step.decision.counted).await;
        stored.map_err(|error| unstored("the brake cannot count the change", &error))
    }

    /// The Node is as `step` wants it.
    async fn finish(&self, name: &str, step: &Step) -> Result<(), UpdateResult> {
        let comparison = &step.decision.comparison;
        let is_incomplete = (comparison.holds().iter()).any(|hold| hold.reason.awaits_input());
        let report_source = comparison.target.report_source;
        if !step.has_startup_taint && !is_incomplete && report_source != ReportSource::Nobody {
            self.gate.finish_new_node(name);
        }
        if !comparison.is_silent() && step.report.is_none() {
            self.finish_forgetting(name).await?;
        }
        Ok(())
    }

    async fn finish_forgetting(&self, name: &str) -> Result<(), UpdateResult> {
        let cleared = self.forgotten.clear(name).await;
        cleared.map_err(|error| unstored("the end of a `forget` cannot be noted", &error))?;
        self.store.reports.finish_forgetting(name);
        Ok(())
    }
}

fn unstored(what: &str, error: &CallError) -> UpdateResult {
    UpdateResult::error(format!("{what} in ConfigMap {STATE_OBJECT}: {error}"))
}

/// Removals first, since the line may be cut and they are what someone will be looking for.
fn summarize(patch: &Patch) -> String {
    if patch.is_bookkeeping {
        return "only what is recorded as owned".into();
    }
    let mut changes: Vec<_> = patch.changes.iter().collect();
    changes.sort_by_key(|change| change.after.is_some());
    let sign = |is_set| if is_set { '+' } else { '-' };
    let lines = (changes.iter()).map(|it| format!("{}{}", sign(it.after.is_some()), it.key));
    text::showable(&lines.collect::<Vec<_>>().join(" "), 1024)
}
