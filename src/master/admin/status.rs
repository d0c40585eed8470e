//! What `admin status` and the metrics say of the master and its nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    fleet::LackingHardware,
    format::{count, rfc3339},
    holds::HoldTotals,
    misspelt_sets::SetNamesInCluster,
    nodes::NodeQueries,
    outages::Outage,
};
use crate::{
    api::v1,
    files::config::LiveConfig,
    master::{
        cache::{NfdMasterActivity, Store},
        config::MasterConfig,
        guards::{
            brake::{self, Brake},
            cordons::Cordons,
            lost_objects::LostObjects,
            pause::PauseControl,
            pool_size::PoolSize,
            startup_taint::{self, Awaited},
        },
        jobs::{Job, Jobs},
    },
    ops::VERSION,
    rules::holds::{Eviction, HoldReason},
    text::some_of,
};

/// How many different warnings of one kind a status shows.
const SHOWN_WARNINGS: usize = 10;
const SHOWN_NAMES: usize = 3;
/// NFD's master is assumed to be running for this long after its last write.
const NFD_MASTER_TIMEOUT: Duration = Duration::from_mins(10);

/// Builds the status of the master and its nodes.
pub struct StatusBuilder {
    pub store: Arc<Store>,
    pub nodes: Arc<NodeQueries>,
    pub jobs: Jobs,
    pub pause: Arc<PauseControl>,
    pub pool_size: Arc<PoolSize>,
    pub brake: Arc<Brake>,
    pub lost_objects: Arc<LostObjects>,
    pub cordons: Arc<Cordons>,
    pub config: watch::Receiver<LiveConfig<MasterConfig>>,
    pub max_qps: u32,
    /// Cancelled when the master starts to shut down.
    pub shutdown: CancellationToken,
    /// When the term began.
    pub began: Instant,
    pub lacking_hardware: Arc<LackingHardware>,
}

impl StatusBuilder {
    pub fn status(&self) -> v1::Status {
        let (paused, counts, cache) = (
            self.pause.paused(),
            self.jobs.queue.counts(),
            &self.store.cache,
        );
        let pause = paused.clone().unwrap_or_default();
        let being_deleted =
            cache.rules.being_deleted().len() + cache.features.being_deleted().len();
        let mut status = v1::Status {
            version: VERSION.into(),
            ready: !self.shutdown.is_cancelled() && self.pause.is_loaded(),
            paused: paused.is_some(),
            paused_since: rfc3339(pause.since),
            pause_reason: pause.reason,
            paused_by: pause.by,
            paused_until: rfc3339(pause.ends_at),
            pause_allows_new_nodes: pause.allow_new_nodes,
            parallelism: count(self.pool_size.get().0.get()),
            max_qps: self.max_qps,
            queued: count(counts.queued),
            updating: count(counts.in_flight),
            failed: count(counts.failed),
            pending_deletions: count(being_deleted),
            shadow: cache.settings().shadow,
            lacking_hardware: count(self.lacking_hardware.get()),
            cordoned_gpus: count(self.cordons.count()),
            ..v1::Status::default()
        };
        // Warnings that need an admin to act come first.
        self.add_nfd_master(&mut status);
        self.add_brake(&mut status);
        self.add_own_warnings(&mut status);
        self.add_nodes(&mut status);
        status.outages = self.outages();
        status
    }

    fn add_nfd_master(&self, status: &mut v1::Status) {
        let cache = &self.store.cache;
        let NfdMasterActivity {
            last_change,
            last_removal,
        } = cache.nodes.nfd_master_activity();
        // Ignore a removal from before this term, since a standby cannot tell the leader's writes
        // from anyone else's. Also ignore one on a node that is being updated, which may be our own
        // write.
        let last_removal = last_removal.filter(|write| {
            write.seen_at > self.began
                && !(self.jobs.queue.key_status(&Job::Node(write.node.clone()))).in_flight
        });
        let writers = [
            ("NFD's master", last_change),
            ("NFD's master, or a prune,", last_removal),
        ];
        let recent = (writers.into_iter()).find_map(|(who, write)| {
            Some((
                who,
                write.filter(|it| it.seen_at.elapsed() < NFD_MASTER_TIMEOUT)?,
            ))
        });
        if let Some((who, write)) = recent.filter(|_| cache.settings().publish) {
            status.rival_master = true;
            status.warnings.push(format!(
                "{who} is still writing, last to {} {} s ago; stop it, since it removes the labels of any node that has no NFD worker",
                write.node,
                write.seen_at.elapsed().as_secs()
            ));
        }
    }

    fn add_brake(&self, status: &mut v1::Status) {
        let counts = self.brake.counts.lock();
        for tripped in counts.tripped() {
            let (change, key) = (
                brake::describe(&tripped.key, tripped.changes_value),
                &tripped.key.1,
            );
            let reach = match tripped.nodes {
                0 => format!(
                    "until this leader has checked whether that change is still due on {}",
                    some_of(counts.unchecked().iter())
                ),
                1 => "on 1 node".into(),
                nodes => format!("on {nodes} nodes"),
            };
            let why = (tripped.evictions.first().map(|it| format!(", {it}"))).unwrap_or_default();
            if status.holds.len() < SHOWN_WARNINGS {
                status.warnings.push(format!(
                    "the brake holds {change} {reach}{why}; undo its cause, or run `nodemark admin approve {key}`"
                ));
            }
            let daemon_set = |eviction| match eviction {
                Eviction::DaemonSet(name) => Some(name),
                _ => None,
            };
            status.held_changes += count(tripped.nodes.max(1));
            status.holds.push(v1::Hold {
                kind: tripped.key.0.name().into(),
                key: tripped.key.1,
                nodes: count(tripped.nodes),
                since: rfc3339(Some(tripped.since)),
                daemon_sets: tripped
                    .evictions
                    .into_iter()
                    .filter_map(daemon_set)
                    .collect(),
            });
        }
        if let Some(more @ 1..) = status.holds.len().checked_sub(SHOWN_WARNINGS) {
            (status.warnings).push(format!(
                "the brake holds {more} more keys, which -o json shows"
            ));
        }
        if let approved @ [_, ..] = counts.approved().as_slice() {
            status.warnings.push(format!(
                "the brake is off for {}, as approved, until 10 minutes pass without such a change",
                some_of(approved.iter())
            ));
        }
    }

    fn add_own_warnings(&self, status: &mut v1::Status) {
        let (cache, config) = (&self.store.cache, self.config.borrow());
        let (rules, settings, warnings) =
            (self.store.rules(), cache.settings(), &mut status.warnings);
        let mut unknown: Vec<_> = rules.holds.iter().map(|hold| &hold.reason).collect();
        unknown.dedup();
        warnings.extend(
            unknown
                .iter()
                .map(|why| format!("nothing is removed while {why}")),
        );
        status.rules_unknown = !unknown.is_empty();
        warnings.extend(
            self.lost_objects
                .warnings()
                .chain(self.cordons.load_error()),
        );
        let error = config.error.iter();
        warnings.extend(error.map(|error| format!("the last good config is in force: {error}")));
        warnings.extend(config.warnings.iter().cloned());
        if !settings.publish && !settings.shadow {
            warnings.push("noPublish is set, so nothing is written".into());
        }
        warnings.extend(cache.watches.errors());
    }

    fn add_nodes(&self, status: &mut v1::Status) {
        let (cache, rules) = (&self.store.cache, self.store.rules());
        let mut nodes_by_warning = BTreeMap::<_, Vec<_>>::new();
        let (mut holds, mut sets) = (HoldTotals::default(), SetNamesInCluster::new(&rules.rows));
        let (mut starting, mut has_topology) = (Vec::new(), false);
        for name in self.store.node_names() {
            let inputs = self.store.inputs(&name);
            status.nodes += u32::from(inputs.node.is_some());
            status.connected += u32::from(inputs.worker.connected);
            status.silent += u32::from(inputs.report_source().is_none());
            let unhealthy = |hardware| count(inputs.worker.devices.unhealthy(hardware).count());
            status.unhealthy_devices += unhealthy(v1::Hardware::Gpu);
            status.unhealthy_ports += unhealthy(v1::Hardware::Rdma);
            has_topology |= inputs.worker.topology.is_published();
            sets.add(&inputs);
            if let Some(node) = &inputs.node {
                let memory = self.nodes.memories.get(&name, node);
                holds.add(&name, memory.holds.iter().map(|(hold, it)| (&**hold, *it)));
                let differs = || {
                    memory.has_differences || !inputs.gpu_differences(&cache.tracking).is_empty()
                };
                status.shadow_differences += u32::from(status.shadow && differs());
            }
            for warning in self.nodes.cheap_warnings(&name, &inputs) {
                (nodes_by_warning.entry(warning).or_default()).push(name.clone());
            }
            if let Some(awaited) = self.nodes.startup_wait(&name, &inputs) {
                let key = startup_taint::key(&inputs);
                let since = key.and_then(|key| cache.nodes.tainted_since(&name, key));
                starting.push((since.unwrap_or_else(Instant::now), name, awaited.name()));
            }
        }
        // A missing CRD deserves a warning only if some worker reports a topology.
        if has_topology {
            status.warnings.extend(cache.topology_watch.errors());
        }

        let mut broken_rules = rules.rows.iter().filter(|row| row.error.is_some()).count();
        let is_listed = |reason: &HoldReason, _| match reason {
            HoldReason::Silent | HoldReason::Foreign | HoldReason::Brake { .. } => false,
            _ => !rules.holds.iter().any(|hold| hold.reason == *reason),
        };
        let mut lines = holds.lines(is_listed);
        for error in rules.rows.iter().flat_map(|row| row.rules.problems()) {
            if (holds.broken_rules).insert((error.object.clone(), error.rule.clone())) {
                lines.push(format!("NodeFeatureRule {error}"));
            }
        }
        for group in cache.groups.values() {
            let errors: Vec<_> = match &group.rules {
                Ok(rules) => rules.problems().map(|it| it.to_string()).collect(),
                Err(error) => vec![format!("{} cannot be read: {error}", group.subject.key)],
            };
            broken_rules += errors.len();
            lines.extend(errors.iter().map(|it| format!("NodeFeatureGroup {it}")));
        }
        let rest = "`nodemark admin status -o json` has every hold, and Events have every error";
        status.warnings.extend(shortened(lines, rest));
        if status.silent < status.nodes {
            status.warnings.extend(sets.warnings(&rules.rows, true));
        }
        status.warnings.extend(summarize_warnings(nodes_by_warning));
        status.broken_rules = count(holds.broken_rules.len() + broken_rules);
        status.contested_keys = count(holds.contested_keys);
        status.held = holds.summaries();
        status.held_nodes = holds.nodes;
        let waits = group_by_cause(starting, &Awaited::NAMES).into_iter();
        status.startup = waits
            .map(|group| v1::StartupWait {
                waiting_for: group.cause.into(),
                nodes: group.nodes,
                oldest_seconds: group.oldest_seconds,
                names: group.names,
            })
            .collect();
    }

    fn outages(&self) -> Vec<v1::Outage> {
        let found = self.nodes.outages.check().into_iter();
        let found = found.map(|(name, it)| (it.since, name, it.outage.name()));
        let groups = group_by_cause(found.collect(), &Outage::NAMES).into_iter();
        groups
            .map(|group| v1::Outage {
                state: group.cause.into(),
                nodes: group.nodes,
                oldest_seconds: group.oldest_seconds,
                names: group.names,
            })
            .collect()
    }
}

/// The nodes that wait for the same cause.
struct WaitingNodes {
    cause: &'static str,
    nodes: u32,
    oldest_seconds: u32,
    /// Those that have waited longest.
    names: Vec<String>,
}

/// Groups nodes, each given as when it began to wait, its name and the cause, in the order of
/// `causes`.
fn group_by_cause(
    mut nodes: Vec<(Instant, String, &str)>,
    causes: &[&'static str],
) -> Vec<WaitingNodes> {
    nodes.sort_unstable();
    let group = |&cause: &&'static str| {
        let nodes: Vec<_> = nodes.iter().filter(|node| node.2 == cause).collect();
        let oldest = nodes.first()?.0.elapsed().as_secs();
        Some(WaitingNodes {
            cause,
            nodes: count(nodes.len()),
            oldest_seconds: oldest.try_into().unwrap_or(u32::MAX),
            names: (nodes.iter().take(SHOWN_NAMES).map(|node| node.1.clone())).collect(),
        })
    };
    causes.iter().filter_map(group).collect()
}

/// The most common warnings, each with a few of its nodes.
fn summarize_warnings(nodes_by_warning: BTreeMap<String, Vec<String>>) -> Vec<String> {
    let mut all: Vec<_> = nodes_by_warning.into_iter().collect();
    all.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    let line =
        |(warning, nodes): &(String, Vec<String>)| format!("{}: {warning}", some_of(nodes.iter()));
    shortened(
        all.iter().map(line).collect(),
        "`nodemark admin node NAME` shows those of one node",
    )
}

fn shortened(mut lines: Vec<String>, where_to_look: &str) -> Vec<String> {
    if let Some(more @ 1..) = lines.len().checked_sub(SHOWN_WARNINGS) {
        lines.truncate(SHOWN_WARNINGS);
        lines.push(format!("{more} more; {where_to_look}"));
    }
    lines
}
