//! The users' objects, in the form in which updates read them.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::{Resource, api::ObjectMeta};

use super::{
    budgeted::{BudgetedRow, WrittenRules},
    json_object::JsonObject,
    quota::{MeasuredRow, MemoryUse},
    retained::RetainedRow,
    sets::SetPool,
    table::Row,
};
use crate::{
    api::{
        nfd::{
            self, HAND_BACK_LABEL, NODE_NAME_LABEL, NodeFeature, NodeFeatureGroup, NodeFeatureRule,
            WORKER_VERSION_ANNOTATION,
        },
        sets::MAX_REPORT_SETS,
    },
    features::{Attributes, Features, Packed, SetState, tree_entry_bytes},
    master::{events::EventSubject, key::ObjectKey},
    rules::{
        OutputHistory, RuleSet,
        budget::Limits,
        holds::HoldScope,
        provenance::{Input, Rank},
    },
};

fn created(metadata: &ObjectMeta) -> Option<Timestamp> {
    metadata.creation_timestamp.as_ref().map(|time| time.0)
}

fn metadata_of(key: &ObjectKey) -> ObjectMeta {
    ObjectMeta {
        name: Some(key.name.clone()),
        namespace: Some(key.namespace.clone()),
        ..ObjectMeta::default()
    }
}

/// Who has written a NodeFeature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeatureAuthor {
    /// NFD's worker. Its object is named after the node, and either has the worker's version
    /// annotation or is in the master's namespace.
    NfdWorker,
    /// `nodemark admin hand-back`, for NFD's master.
    HandBack,
    ThirdParty,
}

/// A NodeFeature.
#[derive(Debug, PartialEq)]
pub struct FeatureRow {
    pub subject: EventSubject,
    pub version: String,
    /// It has been deleted, and waits for a finalizer.
    pub is_terminating: bool,
    pub created: Option<Timestamp>,
    pub node: Option<String>,
    pub author: FeatureAuthor,
    pub features: Features,
    pub labels: Packed,
    /// Why it cannot be decoded or kept, if it cannot.
    pub error: Option<String>,
}

impl Row for FeatureRow {
    fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }
}

impl RetainedRow for FeatureRow {
    const KIND: &str = "NodeFeature";
    const CRD: &str = "nodefeatures.nfd.k8s-sigs.io";

    /// Only third parties' objects are retained. When an NFD worker's object is deleted, its node
    /// turns silent, and so keeps its labels anyway.
    fn retained_uid(&self) -> Option<&str> {
        (self.author == FeatureAuthor::ThirdParty && self.node.is_some())
            .then(|| self.subject.uid())
    }

    fn placeholder(key: &ObjectKey, _: String) -> Self {
        Self::without_spec(&metadata_of(key), "")
    }

    fn placeholder_scope() -> Option<HoldScope> {
        Some(HoldScope::any_output(
            Input::NodeFeature(String::new()),
            Rank::MAX,
        ))
    }
}

impl MeasuredRow for FeatureRow {
    const MEMORY_LIMIT: usize = 512 << 20;

    fn memory_use(&self) -> MemoryUse {
        let mut used = MemoryUse {
            own_bytes: size_of::<Self>() + self.labels.heap_bytes(),
            shared_sets: Vec::new(),
        };
        for (name, state) in self.features.iter() {
            used.own_bytes += tree_entry_bytes(name) + size_of::<SetState>();
            if let SetState::Found(set) = state {
                used.shared_sets.push(set.clone());
            }
        }
        used
    }

    fn into_unreadable(self, error: String) -> Self {
        Self {
            features: Features::default(),
            labels: Packed::default(),
            error: Some(error),
            ..self
        }
    }
}

impl FeatureRow {
    /// `namespace` is the one that the master runs in.
    pub fn new(object: &JsonObject<NodeFeature>, namespace: &str, sets: &SetPool) -> Self {
        let mut row = Self::without_spec(object.meta(), namespace);
        match object.decode() {
            Ok(NodeFeature { spec, .. }) => {
                let features = Features::from(spec.features);
                if features.iter().nth(MAX_REPORT_SETS).is_some() {
                    return row.into_unreadable(format!(
                        "it has more than {MAX_REPORT_SETS} feature sets, which is the limit"
                    ));
                }
                row.features = sets.intern(&features);
                row.labels = spec.labels.into();
            }
            Err(error) => row.error = Some(error),
        }
        row
    }

    fn without_spec(metadata: &ObjectMeta, namespace: &str) -> Self {
        let label = |key| metadata.labels.as_ref()?.get(key);
        let node = label(NODE_NAME_LABEL).cloned();
        let has_worker_version = (metadata.annotations.as_ref())
            .is_some_and(|annotations| annotations.contains_key(WORKER_VERSION_ANNOTATION));
        let is_local = metadata.namespace.as_deref() == Some(namespace);
        Self {
            subject: EventSubject::of::<NodeFeature>(metadata),
            version: metadata.resource_version.clone().unwrap_or_default(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            created: created(metadata),
            author: if label(HAND_BACK_LABEL).is_some() {
                FeatureAuthor::HandBack
            } else if node == metadata.name && (has_worker_version || is_local) {
                FeatureAuthor::NfdWorker
            } else {
                FeatureAuthor::ThirdParty
            },
            node,
            features: Features::default(),
            labels: Packed::default(),
            error: None,
        }
    }

    /// The input that this object's labels and features are attributed to.
    pub fn input(&self) -> Input {
        match self.author {
            FeatureAuthor::NfdWorker => Input::Worker,
            _ => Input::NodeFeature(self.subject.key.to_string()),
        }
    }
}

/// A NodeFeatureRule. Its rules are compiled before it enters the cache.
#[derive(Clone, Debug)]
pub struct RuleRow {
    pub subject: EventSubject,
    pub rules: RuleSet,
    /// Why it cannot be decoded or kept, if it cannot.
    pub error: Option<String>,
    written: Option<WrittenRules>,
}

impl Row for RuleRow {}

impl BudgetedRow for RuleRow {
    const LIMITS: Limits = Limits::RULES;

    fn subject(&self) -> &EventSubject {
        &self.subject
    }

    fn parts(&self) -> Option<(&RuleSet, &WrittenRules)> {
        Some((&self.rules, self.written.as_ref()?))
    }

    fn with_rules(&self, rules: RuleSet) -> Self {
        Self {
            rules,
            ..self.clone()
        }
    }
}

impl PartialEq for RuleRow {
    fn eq(&self, other: &Self) -> bool {
        (&self.subject, &self.error, &self.written)
            == (&other.subject, &other.error, &other.written)
            && self.rules.is_fitted_like(&other.rules)
            && self.rules.history() == other.rules.history()
    }
}

impl RetainedRow for RuleRow {
    const KIND: &str = "NodeFeatureRule";
    const CRD: &str = "nodefeaturerules.nfd.k8s-sigs.io";

    fn retained_uid(&self) -> Option<&str> {
        Some(self.subject.uid())
    }

    fn placeholder(key: &ObjectKey, why: String) -> Self {
        Self::from_rules(RuleSet::missing(&key.name, why))
    }

    fn output_history(&self) -> OutputHistory {
        self.rules.history()
    }

    fn with_history(&self, history: &OutputHistory) -> Option<Self> {
        Some(self.with_rules(self.rules.clone().with_history(history)))
    }
}

impl MeasuredRow for RuleRow {
    const MEMORY_LIMIT: usize = 128 << 20;

    fn memory_use(&self) -> MemoryUse {
        let text = self.written.as_ref().map_or(0, WrittenRules::heap_bytes);
        MemoryUse {
            own_bytes: size_of::<Self>() + text,
            shared_sets: Vec::new(),
        }
    }

    fn into_unreadable(self, error: String) -> Self {
        Self::unreadable(self.subject, error)
    }
}

impl RuleRow {
    pub fn new(object: &JsonObject<NodeFeatureRule>) -> Self {
        let subject = EventSubject::of::<NodeFeatureRule>(object.meta());
        match object.decode() {
            Ok(NodeFeatureRule { spec, .. }) => Self {
                rules: RuleSet::pending(&subject.key.name, created(object.meta())),
                written: Some(WrittenRules::new(&spec.rules)),
                error: None,
                subject,
            },
            Err(error) => Self::unreadable(subject, error),
        }
    }

    fn unreadable(subject: EventSubject, error: String) -> Self {
        let name = &subject.key.name;
        Self {
            rules: RuleSet::unknown(name, format!("NodeFeatureRule {name} cannot be read")),
            written: None,
            error: Some(error),
            subject,
        }
    }

    /// A row, not yet compiled, for the object that a plan proposes in place of `before`.
    pub fn proposed(name: &str, rules: &[nfd::Rule], before: Option<&Self>) -> Self {
        let pending = before.map_or_else(
            || RuleSet::pending(name, None),
            |it| it.rules.pending_edit(),
        );
        Self {
            written: Some(WrittenRules::new(rules)),
            ..Self::from_rules(pending)
        }
    }

    /// A row for rules that are not an object in the cluster.
    fn from_rules(rules: RuleSet) -> Self {
        Self {
            subject: EventSubject::of::<NodeFeatureRule>(&metadata_of(&rules.name().into())),
            rules,
            error: None,
            written: None,
        }
    }
}

/// A NodeFeatureGroup. Its rules are compiled before it enters the cache.
#[derive(Clone, Debug)]
pub struct GroupRow {
    pub subject: EventSubject,
    pub version: String,
    /// The error is why the object cannot be decoded or kept. Its status is then left alone.
    pub rules: Result<RuleSet, String>,
    pub members: BTreeSet<String>,
    written: Option<WrittenRules>,
}

impl Row for GroupRow {}

impl BudgetedRow for GroupRow {
    const LIMITS: Limits = Limits::GROUPS;

    fn subject(&self) -> &EventSubject {
        &self.subject
    }

    fn parts(&self) -> Option<(&RuleSet, &WrittenRules)> {
        self.rules.as_ref().ok().zip(self.written.as_ref())
    }

    fn with_rules(&self, rules: RuleSet) -> Self {
        Self {
            rules: Ok(rules),
            ..self.clone()
        }
    }
}

impl PartialEq for GroupRow {
    fn eq(&self, other: &Self) -> bool {
        self.version == other.version && self.runs_like(other)
    }
}

impl MeasuredRow for GroupRow {
    const MEMORY_LIMIT: usize = 128 << 20;

    fn memory_use(&self) -> MemoryUse {
        let text = self.written.as_ref().map_or(0, WrittenRules::heap_bytes);
        let members = self.members.iter().map(|name| tree_entry_bytes(name));
        MemoryUse {
            own_bytes: size_of::<Self>() + text + members.sum::<usize>(),
            shared_sets: Vec::new(),
        }
    }

    fn into_unreadable(self, error: String) -> Self {
        Self {
            rules: Err(error),
            members: BTreeSet::new(),
            written: None,
            ..self
        }
    }
}

impl GroupRow {
    pub fn new(object: &JsonObject<NodeFeatureGroup>) -> Self {
        let subject = EventSubject::of::<NodeFeatureGroup>(object.meta());
        let decoded = object.decode();
        let group = decoded.as_ref().ok();
        let members = group
            .and_then(|group| group.status.as_ref())
            .map_or(&[][..], |status| &status.nodes);
        let pending = |_| RuleSet::pending(&subject.key.name, created(object.meta()));
        Self {
            version: object.meta().resource_version.clone().unwrap_or_default(),
            rules: decoded.as_ref().map(pending).map_err(Clone::clone),
            members: members.iter().map(|node| node.name.clone()).collect(),
            written: group.map(|group| WrittenRules::new(&group.spec.feature_group_rules)),
            subject,
        }
    }

    /// Whether the two have the same rules, and are both compiled or both refused.
    pub fn runs_like(&self, other: &Self) -> bool {
        let mut both = self.rules.iter().zip(&other.rules);
        self.has_same_spec(other) && both.all(|(ours, theirs)| ours.is_fitted_like(theirs))
    }
}

/// A Namespace: its labels.
#[derive(Debug, PartialEq)]
pub struct NamespaceRow(pub Attributes);

impl Row for NamespaceRow {}
