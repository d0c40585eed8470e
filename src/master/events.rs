//! Tells of a problem once: in the log, and as an Event on the object that has it.

use std::{collections::HashSet, fmt::Write as _};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, ObjectReference},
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
    },
    queue::RateLimiter,
    rules::{RuleError, RuleSet},
    text,
};

/// Events past this many waiting are dropped; the log and `admin status` still have them.
const BACKLOG: usize = 256;
const EVENTS_PER_SECOND: u32 = 10;
/// Past this many problems, all are forgotten and may be told again.
const MAX_REMEMBERED: usize = 50_000;

/// One generation of an object.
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

pub struct Events {
    told: Mutex<HashSet<Digest>>,
    outbox: mpsc::Sender<Event>,
    log_only: bool,
}

impl Events {
    /// The future sends the Events, unless they are only for the log.
    pub fn new(
        client: Client,
        held_lease: HeldLease,
        log_only: bool,
    ) -> (Self, impl Future<Output = ()>) {
        let (outbox, waiting) = mpsc::channel(BACKLOG);
        (
            Self {
                told: Mutex::default(),
                outbox,
                log_only,
            },
            send(client, held_lease, waiting),
        )
    }

    /// Whether `problem` has not come up before.
    pub fn is_new(&self, problem: &str) -> bool {
        let mut told = self.told.lock();
        if told.len() >= MAX_REMEMBERED {
            told.clear();
        }
        told.insert(sets::digest(problem.as_bytes()))
    }

    pub fn warn_once(&self, subject: &EventSubject, reason: &str, topic: &str, message: &str) {
        self.tell_once(subject, Severity::Warning, reason, topic, message);
    }

    /// Tells of the mistakes that `rules` have whatever the node.
    pub fn warn_of_problems(&self, subject: &EventSubject, rules: &RuleSet) {
        for error in rules.problems() {
            self.warn_of_rule(subject, &error);
        }
    }

    pub fn warn_of_rule(&self, subject: &EventSubject, error: &RuleError) {
        let message = format!("rule \"{}\": {}", error.rule, error.cause);
        self.warn_once(subject, "RuleError", &error.rule, &message);
    }

    /// `error` is why the object cannot be decoded, if it cannot.
    pub fn warn_if_unreadable(&self, subject: &EventSubject, error: Option<&String>) {
        if let Some(error) = error {
            let message = format!("the object cannot be read: {error}");
            self.warn_once(subject, "InvalidObject", "", &message);
        }
    }

    /// Does nothing if this generation of `subject` has had an Event about `topic`.
    pub fn tell_once(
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
        // The name follows from the problem, so a restarted master finds that it has told already.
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
        // The API server takes Events about cluster-wide objects only in this namespace.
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
