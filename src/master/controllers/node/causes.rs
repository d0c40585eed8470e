//! Says why a write changes each key, and sums up what an edit of a NodeFeatureRule has changed.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    master::{
        cache::RuleSnapshot,
        events::{EventSubject, Events, Severity},
    },
    rules::{
        holds::ItemChange,
        provenance::{Input, Provenance},
    },
    text::{shorten, showable, some_of},
};

/// A rule that changes at least this many nodes gets an Event.
const MANY_NODES: usize = 10;
/// A rollout is over when its rule has changed no node for this long.
const QUIET_TIME: Duration = Duration::from_secs(5);
/// The most keys that are counted for one rule.
const MAX_KEYS: usize = 100;

/// One change of a write, with what has led to it.
pub struct CausedChange<'a> {
    pub change: &'a ItemChange,
    pub cause: String,
    /// The NodeFeatureRule, if one that still exists is the cause.
    rule: Option<&'a EventSubject>,
}

impl<'a> CausedChange<'a> {
    /// `now` has the inputs that give each key, and `before` those that gave it.
    pub fn new(
        change: &'a ItemChange,
        now: &Provenance,
        before: &Provenance,
        rules: &'a RuleSnapshot,
    ) -> Self {
        let provenance = if change.after.is_some() { now } else { before };
        let input = provenance
            .winner(change.kind, &change.key)
            .map(|(_, input)| input);
        let mut rule = None;
        let source = input.map(|input| match input {
            Input::Worker => "the worker".into(),
            Input::Source(name) => format!("the worker's source {name}"),
            Input::WorkerRule(name) => format!("worker rule {name}"),
            Input::FeatureFile(name) => format!("features.d/{name}"),
            Input::NodeFeature(name) => format!("NodeFeature {name}"),
            Input::Rule { object, rule: name } => {
                rule = rules.row(object).map(|row| &row.subject);
                let edit = rule.map_or("deleted".into(), |it| {
                    format!("generation {}", it.generation())
                });
                format!("rule \"{name}\" ({object}, {edit})")
            }
        });
        let is_filtered = change.after.is_none() && now.winner(change.kind, &change.key).is_some();
        let cause = match (source, &change.after) {
            _ if is_filtered => "the master's config drops it".into(),
            (Some(source), Some(_)) => source,
            (Some(source), None) => format!("no longer given by {source}"),
            (None, _) => "no input gives it".into(),
        };
        Self {
            change,
            cause: shorten(&cause, 320),
            rule: rule.filter(|_| !is_filtered),
        }
    }
}

/// For the log. Removals come first, since the line may be cut.
pub fn describe(changes: &[CausedChange]) -> String {
    let (removals, others): (Vec<_>, Vec<_>) =
        changes.iter().partition(|it| it.change.after.is_none());
    let lines = removals.into_iter().chain(others).take(16).map(
        |CausedChange { change, cause, .. }| {
            let [before, after] = [&change.before, &change.after]
                .map(|it| it.as_deref().map_or("(none)".into(), |it| shorten(it, 64)));
            format!("{}: {before} -> {after}, {cause}", change.key)
        },
    );
    showable(&lines.collect::<Vec<_>>().join("; "), 2048)
}

struct Rollout {
    subject: EventSubject,
    nodes: BTreeSet<String>,
    /// Each as `set KEY` or `removed KEY`.
    keys: BTreeSet<String>,
    last_write: Instant,
}

/// By the UID and the generation of their NodeFeatureRule.
#[derive(Default)]
pub struct Rollouts(Mutex<HashMap<(String, i64), Rollout>>);

impl Rollouts {
    pub fn record(&self, node: &str, changes: &[CausedChange]) {
        let mut rollouts = self.0.lock();
        for (change, subject) in changes.iter().filter_map(|it| Some((it.change, it.rule?))) {
            let rollout = rollouts
                .entry((subject.uid().into(), subject.generation()))
                .or_insert_with(|| Rollout {
                    subject: subject.clone(),
                    nodes: BTreeSet::new(),
                    keys: BTreeSet::new(),
                    last_write: Instant::now(),
                });
            rollout.last_write = Instant::now();
            rollout.nodes.insert(node.into());
            let key = format!(
                "{} {}",
                if change.after.is_some() {
                    "set"
                } else {
                    "removed"
                },
                change.key
            );
            if rollout.keys.len() < MAX_KEYS {
                rollout.keys.insert(key);
            }
        }
    }

    /// Records at most one Event for each generation of a rule. It never returns.
    pub async fn keep_summing_up(&self, events: &Events) {
        loop {
            sleep(QUIET_TIME).await;
            let ended: Vec<_> = self
                .0
                .lock()
                .extract_if(|_, it| it.last_write.elapsed() >= QUIET_TIME)
                .collect();
            for (
                _,
                Rollout {
                    subject,
                    nodes,
                    keys,
                    ..
                },
            ) in ended
                .into_iter()
                .filter(|it| it.1.nodes.len() >= MANY_NODES)
            {
                let keys = some_of(keys.iter());
                let message = format!(
                    "generation {} has changed {} nodes: {keys}",
                    subject.generation(),
                    nodes.len()
                );
                events.record_once(&subject, Severity::Normal, "NodesChanged", "", &message);
            }
        }
    }
}
