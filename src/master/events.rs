//! Reports each problem once: in the log, and as an Event on the object that has it.

use std::{collections::HashSet, fmt::Write as _};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client, Resource,
    api::{ObjectMeta, PostParams},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::{key::ObjectKey, leader::HeldLease};
use crate::{
    api::{
        cluster,
        sets::{self, Digest},
        v1,
    },
    queue::RateLimiter,
    rules::{RuleError, RuleSet},
    text,
};

/// How many Events may wait to be sent. Any more are dropped, but the log and `admin status` still
/// show their problems.
const BACKLOG: usize = 256;
const EVENTS_PER_SECOND: u32 = 10;
/// How many problems are remembered. At this number all are forgotten, and may be reported again.
const MAX_REMEMBERED: usize = 50_000;

/// The object that an Event is about, at one generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSubject {
    pub key: ObjectKey,
    api_version: String,
    kind: String,
    uid: Option<String>,
    generation: Option<i64>,
}

impl EventSubject {
    pub fn of<K: Resource<DynamicType = ()>>(metadata: &ObjectMeta) -> Self {
        Self {
            key: metadata.into(),
            api_version: K::api_version(&()).into(),
            kind: K::kind(&()).into(),
            uid: metadata.uid.clone(),
            generation: metadata.generation,
        }
    }

    pub fn of_node(name: &str, uid: Option<String>) -> Self {
        Self::of::<Node>(&ObjectMeta {
            name: Some(name.into()),
            uid,
            ..ObjectMeta::default()
        })
    }

    pub fn of_pod(pod: &v1::Pod) -> Self {
        Self::of::<Pod>(&ObjectMeta {
            namespace: Some(pod.namespace.clone()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()).filter(|uid| !uid.is_empty()),
            ..ObjectMeta::default()
        })
    }

    pub fn generation(&self) -> i64 {
        self.generation.unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }
}

/// An Event's `type`.
#[derive(Clone, Copy, Debug)]
pub enum Severity {
    Normal,
    Warning,
}

/// Records Events during one term as leader, without repeats.
pub struct Events {
    /// The digests of the problems that have been reported.
    reported: Mutex<HashSet<Digest>>,
    outbox: mpsc::Sender<Event>,
    log_only: bool,
}

impl Events {
    /// Returns the recorder, and a future that sends its Events and must be spawned. With
    /// `log_only`, problems are logged but no Event is sent.
    pub fn new(
        client: Client,
        held_lease: HeldLease,
        log_only: bool,
    ) -> (Self, impl Future<Output = ()>) {
        let (outbox, waiting) = mpsc::channel(BACKLOG);
        (
            Self {
                reported: Mutex::default(),
                outbox,
                log_only,
            },
            send(client, held_lease, waiting),
        )
    }

    /// Remembers `problem`, and returns whether this is the first time that it has come up.
    pub fn is_new(&self, problem: &str) -> bool {
        let mut reported = self.reported.lock();
        if reported.len() >= MAX_REMEMBERED {
            reported.clear();
        }
        reported.insert(sets::digest(problem.as_bytes()))
    }

    /// As [`Self::record_once`], for a warning.
    pub fn warn_once(&self, subject: &EventSubject, reason: &str, topic: &str, message: &str) {
        self.record_once(subject, Severity::Warning, reason, topic, message);
    }

    /// Warns of the errors in `rules` that do not depend on any node.
    pub fn warn_of_static_errors(&self, subject: &EventSubject, rules: &RuleSet) {
        for error in rules.problems() {
            self.warn_of_rule_error(subject, &error);
        }
    }

    pub fn warn_of_rule_error(&self, subject: &EventSubject, error: &RuleError) {
        self.warn_once(subject, "RuleError", &error.rule, &error.within_object());
    }

    /// Warns that the object cannot be decoded, if there is an `error`.
    pub fn warn_if_unreadable(&self, subject: &EventSubject, error: Option<&String>) {
        if let Some(error) = error {
            let message = format!("the object cannot be read: {error}");
            self.warn_once(subject, "InvalidObject", "", &message);
        }
    }

    /// Logs `message` and records it as an Event, unless this generation of `subject` already has
    /// one with this `reason` and `topic`. The topic only tells problems apart, and is not shown.
    pub fn record_once(
        &self,
        subject: &EventSubject,
        severity: Severity,
        reason: &str,
        topic: &str,
        message: &str,
    ) {
        let identity = format!(
            "{:?}/{:?}/{reason}/{topic}",
            subject.uid, subject.generation
        );
        if !self.is_new(&identity) {
            return;
        }
        let (kind, key) = (&subject.kind, &subject.key);
        match severity {
            Severity::Normal => info!(kind, name = %key, reason, "{message}"),
            Severity::Warning => warn!(kind, name = %key, reason, "{message}"),
        }
        if self.log_only {
            return;
        }
        // The Event's name is derived from the problem, so that after a restart the create
        // conflicts instead of adding a duplicate.
        let mut name = subject
            .key
            .name
            .chars()
            .take(200)
            .collect::<String>()
            .trim_end_matches(['.', '-'])
            .to_owned()
            + ".";
        for byte in &sets::digest(identity.as_bytes())[..8] {
            let _ = write!(name, "{byte:02x}");
        }
        let namespace =
            Some(subject.key.namespace.clone()).filter(|namespace| !namespace.is_empty());
        let now = Some(Time(Timestamp::now()));
        let _ = self.outbox.try_send(Event {
            metadata: ObjectMeta {
                name: Some(name),
                namespace: namespace.clone(),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(subject.api_version.clone()),
                kind: Some(subject.kind.clone()),
                name: Some(subject.key.name.clone()),
                namespace,
                uid: subject.uid.clone(),
                ..ObjectReference::default()
            },
            type_: Some(format!("{severity:?}")),
            reason: Some(reason.into()),
            message: Some(text::shorten(message, 1024)),
            source: Some(EventSource {
                component: Some("nodemark-master".into()),
                host: None,
            }),
            count: Some(1),
            first_timestamp: now.clone(),
            last_timestamp: now,
            ..Event::default()
        });
    }
}

async fn send(client: Client, held_lease: HeldLease, mut waiting: mpsc::Receiver<Event>) {
    let rate = RateLimiter::per_second(EVENTS_PER_SECOND);
    while let Some(event) = waiting.recv().await {
        rate.take().await;
        // The API server accepts Events about cluster-scoped objects only in namespace `default`.
        let namespace = event.metadata.namespace.as_deref().unwrap_or("default");
        let api = Api::namespaced(client.clone(), namespace);
        let params = PostParams::default();
        let create = cluster::call(api.create(&params, &event));
        match held_lease.run(create).await {
            Some(Err(error)) if !error.is_conflict() => warn!(%error, "cannot record an Event"),
            _ => {}
        }
    }
}
