//! Keeps a node's desired state small enough to fit in a Node.

use std::{borrow::Cow, collections::BTreeMap};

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
struct Share {
    bytes: usize,
    items: Vec<(ItemKind, String)>,
}

impl Desired {
    /// While the total is over the limit, drops the new items of the object or file that adds the
    /// most.
    pub(super) fn fit(&mut self, present: CurrentValue<'_>) {
        let sizes = self
            .items()
            .map(|(kind, key, it)| item_bytes(kind, &key, it));
        let mut total: usize = sizes.sum();
        if total <= MAX_BYTES {
            return;
        }
        let mut wholes = self.shares(present);
        let mut dropped = Vec::new();
        let weight = |parts: &BTreeMap<_, Share>| parts.values().map(|it| it.bytes).sum::<usize>();
        while total > MAX_BYTES
            && let Some((whole, parts)) = wholes.iter_mut().max_by_key(|(_, parts)| weight(parts))
            && let Some((largest, share)) = parts.iter().max_by_key(|(_, share)| share.bytes)
        {
            // If one rule accounts for most of its object's size, only that rule's items are
            // dropped.
            let (culprit, is_alone) = (largest.clone(), share.bytes * 2 > weight(parts));
            let (held, shares) = if is_alone {
                (culprit.clone(), Vec::from_iter(parts.remove(&culprit)))
            } else {
                (whole.clone(), std::mem::take(parts).into_values().collect())
            };
            total -= shares.iter().map(|share| share.bytes).sum::<usize>();
            let items: Vec<_> = shares.into_iter().flat_map(|share| share.items).collect();
            dropped.extend(items.iter().map(|(kind, key)| KeyId::new(*kind, key)));
            self.note_too_much(held, culprit, &items);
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
    fn shares(&self, present: CurrentValue<'_>) -> BTreeMap<Input, BTreeMap<Input, Share>> {
        let mut wholes = BTreeMap::<_, BTreeMap<_, Share>>::new();
        for (kind, key, value) in self.items() {
            let grows = present(kind, &key)
                .is_none_or(|old| item_bytes(kind, &key, old) < item_bytes(kind, &key, value));
            if grows && let Some((_, input)) = self.provenance.winner(kind, &key) {
                let parts = wholes.entry(input.whole()).or_default();
                let share = parts.entry(input.clone()).or_default();
                share.bytes += item_bytes(kind, &key, value);
                share.items.push((kind, key.into_owned()));
            }
        }
        wholes
    }

    fn note_too_much(&mut self, held: Input, culprit: Input, items: &[(ItemKind, String)]) {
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
