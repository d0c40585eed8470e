//! The annotations that record which items on a Node are ours. They have NFD's names and format, so
//! that either program can take over from the other.

use std::{borrow::Cow, collections::BTreeSet};

use super::view::NodeView;
use crate::{
    features::names::{self, FEATURE_NAMESPACE},
    rules::filter::{ItemKeys, ItemKind, OWN_NAMESPACE},
};

const NFD_NAMESPACE: &str = "nfd.node.kubernetes.io";
/// NFD lists its taints here whatever its instance.
const NFD_TAINTS: &str = "nfd.node.kubernetes.io/taints";
/// The value that both marker annotations are written with. Only their presence matters.
pub(super) const MARKED: &str = "true";

/// Formats a taint as `key=value:Effect`, or as `key:Effect` if it has no value.
pub fn format_taint(identity: &str, value: &str) -> String {
    if value.is_empty() {
        identity.into()
    } else {
        identity.replacen(':', &format!("={value}:"), 1)
    }
}

/// Which workers have reported for a Node, according to its annotations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerHistory {
    /// The node has had a worker, ours or NFD's.
    pub had_worker: bool,
    /// Our worker has replaced NFD's.
    pub taken_over: bool,
}

/// The names of the tracking annotations.
#[derive(Clone, Debug)]
pub struct Tracking {
    /// In the order of [`ItemKind`].
    names: [String; 4],
    namespace: String,
    /// The marker for a Node that has tracking annotations although it has never had a worker.
    pub(super) workerless: String,
    /// The marker for a Node on which our worker has taken over, so that the NodeFeature of NFD's
    /// worker is outdated.
    pub(super) taken_over: String,
    /// What the message of each of our conditions ends in.
    pub(super) signature: String,
}

impl Tracking {
    /// `instance` separates several installations in one cluster. They must share no annotation, or
    /// each would keep undoing the other's writes.
    pub fn new(instance: Option<&str>) -> Self {
        let prefix = instance.map(|name| format!("{name}.")).unwrap_or_default();
        let namespace = format!("{prefix}{NFD_NAMESPACE}");
        let names = [
            format!("{namespace}/feature-labels"),
            format!("{namespace}/feature-annotations"),
            format!("{namespace}/extended-resources"),
            format!("{namespace}/taints"),
        ];
        Self {
            names,
            namespace,
            workerless: format!("{prefix}{OWN_NAMESPACE}/workerless"),
            signature: format!(
                "{}{})",
                super::view::SIGNATURE,
                instance.map(|name| format!("/{name}")).unwrap_or_default()
            ),
            taken_over: format!("{prefix}{OWN_NAMESPACE}/taken-over"),
        }
    }

    pub(super) fn name(&self, kind: ItemKind) -> &str {
        &self.names[kind as usize]
    }

    /// Annotations that older releases of NFD wrote, and newer ones remove.
    pub(super) fn obsolete(&self) -> [String; 2] {
        ["master.version", "worker.version"].map(|name| format!("{}/{name}", self.namespace))
    }

    /// Whether `annotation` is part of NFD's bookkeeping or of ours.
    pub(super) fn is_bookkeeping(&self, annotation: &str) -> bool {
        names::split(annotation).0 == Some(&self.namespace)
            || annotation == self.workerless
            || annotation == self.taken_over
    }

    pub fn history(&self, node: &NodeView) -> WorkerHistory {
        let has = |name: &str| node.annotations.contains_key(name);
        WorkerHistory {
            had_worker: self.tracks_any(node) && !has(&self.workerless),
            taken_over: has(&self.taken_over),
        }
    }

    /// Whether anything on `node` is listed as ours.
    pub fn tracks_any(&self, node: &NodeView) -> bool {
        (self.names.iter()).any(|name| node.annotations.contains_key(name))
    }

    pub fn tracks_labels(&self, node: &NodeView) -> bool {
        node.annotations.contains_key(self.name(ItemKind::Label))
    }

    /// The keys that `node` lists as ours.
    pub fn listed<'a>(&self, node: &'a NodeView, kind: ItemKind) -> TrackedKeys<'a> {
        TrackedKeys::parse(node, self.name(kind), kind)
    }

    /// What is ours on `node`, with its values.
    pub fn owned(&self, node: &NodeView, kind: ItemKind) -> Vec<(String, String)> {
        let listed = self.listed(node, kind).keys().into_iter();
        listed
            .filter_map(|key| Some((key.clone(), node.value(kind, &key)?.to_owned())))
            .collect()
    }

    /// Computes [`NodeView::disowned`] for `after`. Our own writes remove an item and its tracking
    /// entry together, so they add nothing to the result.
    pub fn disowned(&self, before: &NodeView, after: &NodeView) -> ItemKeys {
        let mut disowned = ItemKeys::new();
        if before.uid != after.uid {
            return disowned;
        }
        for kind in ItemKind::ALL {
            let name = self.name(kind);
            if before.disowned.is_empty()
                && before.annotations.get(name) == after.annotations.get(name)
            {
                continue;
            }
            let earlier = before
                .disowned
                .iter()
                .filter(|(of, _)| *of == kind)
                .map(|(_, key)| key.clone());
            let listed = self.listed(after, kind);
            let were_listed = self.listed(before, kind);
            let keys = were_listed.without(&listed).chain(earlier);
            let lost = keys.filter(|key| !listed.contains(key) && after.value(kind, key).is_some());
            disowned.extend(lost.map(|key| (kind, key)));
        }
        disowned
    }
}

/// The keys that are not listed as ours, but may have been. Such a key is listed again if it is
/// still desired, and is never removed before that.
pub(super) fn claimable(node: &NodeView, kind: ItemKind) -> BTreeSet<String> {
    let disowned = node.disowned.iter().filter(|(of, _)| *of == kind);
    let mut keys: BTreeSet<_> = disowned.map(|(_, key)| key.clone()).collect();
    if kind == ItemKind::Taint {
        keys.extend(TrackedKeys::parse(node, NFD_TAINTS, kind).keys());
    }
    keys
}

/// The keys in one tracking annotation, sorted. They borrow from the Node, because every update
/// parses them all.
pub struct TrackedKeys<'a>(Vec<TrackedKey<'a>>);

/// `(true, name)` for a key in the feature namespace, and `(false, key)` for any other.
type TrackedKey<'a> = (bool, Cow<'a, str>);

impl<'a> TrackedKeys<'a> {
    fn parse(node: &'a NodeView, annotation: &str, kind: ItemKind) -> Self {
        let list = node.annotations.get(annotation).map_or("", String::as_str);
        let mut entries: Vec<_> = (list.split(',').map(str::trim))
            .filter(|written| !written.is_empty())
            .map(|written| parse_entry(kind, written))
            .collect();
        // The stable sort is quick on a list that is nearly in order, as those that we write are.
        entries.sort();
        entries.dedup();
        Self(entries)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.binary_search(&entry(key)).is_ok()
    }

    /// Like [`Self::contains`], but tries the index `next` first and then advances it. Looking up keys
    /// in sorted order therefore seldom needs a search.
    pub(super) fn contains_near(&self, key: &str, next: &mut usize) -> bool {
        self.has_near(&entry(key), next)
    }

    fn has_near(&self, entry: &TrackedKey<'_>, next: &mut usize) -> bool {
        let found = match self.0.get(*next) {
            Some(near) if near == entry => Ok(*next),
            _ => self.0.binary_search(entry),
        };
        found.inspect(|index| *next = index + 1).is_ok()
    }

    pub fn keys(&self) -> BTreeSet<String> {
        self.0.iter().map(key_of).collect()
    }

    /// The keys that `other` does not have.
    fn without(&self, other: &Self) -> impl Iterator<Item = String> {
        let mut next = 0;
        (self
            .0
            .iter()
            .filter(move |it| !other.has_near(it, &mut next)))
        .map(key_of)
    }
}

fn entry(key: &str) -> TrackedKey<'_> {
    let name = names::in_feature_namespace(key);
    (name.is_some(), name.unwrap_or(key).into())
}

fn key_of((is_feature, rest): &TrackedKey<'_>) -> String {
    if *is_feature {
        [FEATURE_NAMESPACE, "/", rest].concat()
    } else {
        rest.to_string()
    }
}

fn parse_entry(kind: ItemKind, written: &str) -> TrackedKey<'_> {
    if kind == ItemKind::Taint {
        let (pair, effect) = written.rsplit_once(':').unwrap_or((written, ""));
        let key = pair.split_once('=').map_or(pair, |(key, _)| key);
        let identity = format!("{key}:{effect}");
        let (is_feature, rest) = entry(&identity);
        return (is_feature, rest.into_owned().into());
    }
    match written.strip_prefix('/') {
        Some(key) => entry(key),
        None if written.contains('/') => entry(written),
        None => (true, written.into()),
    }
}

/// The annotation that lists `items`; `None` if there are none. Taints keep their order.
pub(super) fn format_list<'a>(kind: ItemKind, items: &[(&'a str, &str)]) -> Option<String> {
    let written = |&(key, value): &(&'a str, &str)| match (kind, names::split(key)) {
        (ItemKind::Taint, _) => Cow::from(format_taint(key, value)),
        (_, (Some(FEATURE_NAMESPACE), name)) => name.into(),
        (_, (Some(_), _)) => key.into(),
        // Without the slash, this would be parsed as a key in the feature namespace. NFD ignores
        // entries of this form.
        (_, (None, name)) => format!("/{name}").into(),
    };
    let mut entries: Vec<_> = items.iter().map(written).collect();
    if kind != ItemKind::Taint {
        entries.sort();
    }
    (!entries.is_empty()).then(|| entries.join(","))
}
