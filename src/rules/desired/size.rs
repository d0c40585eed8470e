//! Keeps a node's desired state small enough to fit in a Node.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BinaryHeap},
};

use super::{CurrentValue, Desired, Dropped};
use crate::{
    features::names,
    rules::{
        filter::{DropCause, ItemKind},
        holds::{Hold, HoldScope},
        provenance::{Input, KeyId},
    },
};

/// How much all items together may add to a Node's annotations, including the tracking annotations.
/// The API server refuses the whole write above 256 KiB, and other writers need some room too.
pub const MAX_BYTES: usize = 240 << 10;
/// The minimum size that an item counts as. This limits the number of items, which keeps the whole
/// Node within etcd's limit on the size of an object.
const MIN_ITEM_BYTES: usize = 24;

/// How much an item counts towards [`MAX_BYTES`]: its entry in the tracking annotation and, for an
/// annotation, its own key and value.
pub fn item_bytes(kind: ItemKind, key: &str, value: &str) -> usize {
    let listed = match names::split(key) {
        (Some(names::FEATURE_NAMESPACE), name) if kind != ItemKind::Taint => name.len(),
        _ => key.len(),
    };
    let own = match kind {
        ItemKind::Annotation => key.len() + value.len(),
        ItemKind::Taint => value.len() + 1,
        ItemKind::Label | ItemKind::Resource => 0,
    };
    MIN_ITEM_BYTES.max(own + listed + 1)
}

/// The items that one input would add to the Node.
#[derive(Default)]
struct AddedItems {
    bytes: usize,
    items: Vec<(ItemKind, String)>,
}

impl Desired {
    /// While the total is over the limit, drops the new items of the object or file that adds the
    /// most.
    pub(super) fn enforce_size_limit(&mut self, present: CurrentValue<'_>) {
        let sizes = self
            .items()
            .map(|(kind, key, it)| item_bytes(kind, &key, it));
        let mut total: usize = sizes.sum();
        if total <= MAX_BYTES {
            return;
        }
        let mut objects = self.additions(present);
        let mut dropped = Vec::new();
        let total_bytes =
            |by_rule: &BTreeMap<_, AddedItems>| by_rule.values().map(|it| it.bytes).sum::<usize>();
        let sizes = objects.iter();
        let mut by_size: BinaryHeap<_> =
            (sizes.map(|(object, by_rule)| (total_bytes(by_rule), object.clone()))).collect();
        while total > MAX_BYTES
            && let Some((bytes, object)) = by_size.pop()
            && let Some(by_rule) = objects.get_mut(&object)
            && let Some((largest, added)) = by_rule.iter().max_by_key(|(_, added)| added.bytes)
        {
            // If one rule accounts for most of its object's size, only that rule's items are
            // dropped.
            let (culprit, is_dominant) = (largest.clone(), added.bytes * 2 > bytes);
            let (held, additions) = if is_dominant {
                (culprit.clone(), Vec::from_iter(by_rule.remove(&culprit)))
            } else {
                (
                    object.clone(),
                    std::mem::take(by_rule).into_values().collect(),
                )
            };
            by_size.push((total_bytes(by_rule), object));
            total -= additions.iter().map(|added| added.bytes).sum::<usize>();
            let items: Vec<_> = additions
                .into_iter()
                .flat_map(|added| added.items)
                .collect();
            dropped.extend(items.iter().map(|(kind, key)| KeyId::new(*kind, key)));
            self.record_too_large(held, culprit, &items);
        }

        dropped.sort_unstable();
        let stays = |kind, key: &str| dropped.binary_search(&KeyId::new(kind, key)).is_err();
        self.labels.retain(|key, _| stays(ItemKind::Label, key));
        (self.annotations).retain(|key, _| stays(ItemKind::Annotation, key));
        self.resources
            .retain(|key, _| stays(ItemKind::Resource, key));
        (self.taints).retain(|taint| stays(ItemKind::Taint, &taint.identity()));
    }

    /// What each input would add to the Node, grouped by object or file, and within an object by
    /// rule.
    fn additions(&self, present: CurrentValue<'_>) -> BTreeMap<Input, BTreeMap<Input, AddedItems>> {
        let mut objects = BTreeMap::<_, BTreeMap<_, AddedItems>>::new();
        for (kind, key, value) in self.items() {
            let grows = present(kind, &key)
                .is_none_or(|old| item_bytes(kind, &key, old) < item_bytes(kind, &key, value));
            if grows && let Some((_, input)) = self.provenance.winner(kind, &key) {
                let by_rule = objects.entry(input.whole()).or_default();
                let added = by_rule.entry(input.clone()).or_default();
                added.bytes += item_bytes(kind, &key, value);
                added.items.push((kind, key.into_owned()));
            }
        }
        objects
    }

    fn record_too_large(&mut self, held: Input, culprit: Input, items: &[(ItemKind, String)]) {
        let Some(((kind, key), others)) = items.split_first() else {
            return;
        };
        let dropped = Dropped {
            kind: *kind,
            key: key.clone(),
            cause: DropCause::TooMuch {
                others: others.len(),
            },
            culprit: Some(culprit),
        };
        self.holds.push(Hold {
            scope: HoldScope::any_output(held, 0),
            reason: dropped.reason(),
        });
        self.dropped.push(dropped);
    }

    /// Each item's kind, key and value. A resource's value is left empty.
    fn items(&self) -> impl Iterator<Item = (ItemKind, Cow<'_, str>, &str)> {
        let labels =
            (self.labels.iter()).map(|(key, it)| (ItemKind::Label, key.into(), it.as_str()));
        let annotations = (self.annotations.iter())
            .map(|(key, it)| (ItemKind::Annotation, key.into(), it.as_str()));
        let resources = (self.resources.keys()).map(|key| (ItemKind::Resource, key.into(), ""));
        let taints = (self.taints.iter())
            .map(|it| (ItemKind::Taint, it.identity().into(), it.value.as_str()));
        labels.chain(annotations).chain(resources).chain(taints)
    }

    pub fn keys(&self) -> impl Iterator<Item = (ItemKind, Cow<'_, str>)> {
        self.items().map(|(kind, key, _)| (kind, key))
    }
}
