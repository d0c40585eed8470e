//! Compares a Node with its desired state, and divides the differences into changes that are due
//! and changes that are held.

use std::collections::HashMap;

use super::{
    diff::{ReportSource, Target, reconcile},
    past_provenance,
    tracking::Tracking,
    view::NodeView,
};
use crate::rules::{
    desired::Desired,
    filter::{DropCause, ItemKind, Policy},
    holds::{Hold, HoldReason, HoldScope, ItemChange},
    provenance::{KeyId, Provenance},
};

/// What else decides whether a change may be made, besides the holds of the desired state.
#[derive(Clone, Copy)]
pub struct WriteConstraints<'a> {
    pub policy: &'a Policy,
    /// Whether a value that someone else has set may be replaced.
    pub overwrite: bool,
    /// Which inputs this master has seen give the Node's keys in earlier updates.
    pub past_provenance: &'a Provenance,
}

/// The differences between a Node and its desired state.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// The input for [`super::diff`]. All holds are in `target.desired.holds`.
    pub target: Target,
    /// The changes that may be written now.
    pub due: Vec<ItemChange>,
    /// The changes that are held, each with the index of its hold in [`Self::holds`].
    held: Vec<(ItemChange, usize)>,
}

impl Comparison {
    pub fn new(
        node: &NodeView,
        desired: Desired,
        report_source: ReportSource,
        tracking: &Tracking,
        constraints: WriteConstraints<'_>,
    ) -> Self {
        let mut comparison = Self::default();
        (comparison.target.desired, comparison.target.report_source) = (desired, report_source);
        let index = HoldIndex::new(comparison.holds());
        for change in changes(node, &comparison.target, tracking) {
            let Desired {
                holds, provenance, ..
            } = &comparison.target.desired;
            let covers = |at: usize| {
                holds[at]
                    .scope
                    .covers(&change, provenance, constraints.past_provenance)
            };
            if let Some(position) = index.first(change.id(), covers) {
                comparison.record_held(change, position);
            } else if let Some(reason) = why_not_allowed(&change, provenance, constraints) {
                comparison.hold(change, reason);
            } else {
                comparison.due.push(change);
            }
        }
        comparison
    }

    /// The comparison for a silent node, on which nothing may change.
    pub fn silent() -> Self {
        let mut comparison = Self::default();
        comparison.target.desired.holds.push(Hold {
            scope: HoldScope::Node,
            reason: HoldReason::Silent,
        });
        comparison
    }

    pub fn is_silent(&self) -> bool {
        self.holds()
            .iter()
            .any(|hold| hold.scope == HoldScope::Node)
    }

    pub fn holds(&self) -> &[Hold] {
        &self.target.desired.holds
    }

    /// Each change that must wait, and the hold that it waits for.
    pub fn held(&self) -> impl Iterator<Item = (&ItemChange, &Hold)> {
        (self.held.iter()).map(|(change, index)| (change, &self.holds()[*index]))
    }

    /// Each hold, and how many changes it keeps back.
    pub fn holds_with_counts(&self) -> impl Iterator<Item = (&Hold, usize)> {
        let mut counts = vec![0; self.holds().len()];
        for (_, index) in &self.held {
            counts[*index] += 1;
        }
        self.holds().iter().zip(counts)
    }

    /// Adds a hold on one key. Any change of it that was due now waits.
    pub fn hold_key(&mut self, kind: ItemKind, key: &str, reason: HoldReason) {
        match (self.due.iter()).position(|it| it.kind == kind && it.key == key) {
            Some(index) => {
                let change = self.due.remove(index);
                self.hold(change, reason);
            }
            None => self.target.desired.holds.push(Hold {
                scope: HoldScope::one_key(kind, key),
                reason,
            }),
        }
    }

    /// Adds one hold for all due changes that `must_wait`, if there are any.
    pub fn hold_changes(&mut self, must_wait: impl Fn(&ItemChange) -> bool, reason: HoldReason) {
        let changes: Vec<_> = self.due.extract_if(.., |it| must_wait(it)).collect();
        if changes.is_empty() {
            return;
        }
        let scope = HoldScope::Keys(changes.iter().map(|it| (it.kind, it.key.clone())).collect());
        for change in changes {
            self.record_held(change, self.holds().len());
        }
        self.target.desired.holds.push(Hold { scope, reason });
    }

    /// Makes the removal of the startup taint `key` due. It is added to the next patch only if
    /// `is_next`.
    pub fn remove_startup_taint(&mut self, node: &NodeView, key: &str, is_next: bool) {
        let wanted = &self.target.desired.taints;
        // A taint that a rule asks for is not removed, because the next update would add it again.
        let is_wanted = |identity: &String| wanted.iter().any(|it| it.identity() == *identity);
        for taint in node.taints.iter().filter(|taint| taint.key == key) {
            let identity = taint.identity();
            if !is_wanted(&identity) && !self.due.iter().any(|it| it.key == identity) {
                self.target
                    .startup_taints_to_remove
                    .extend(is_next.then(|| identity.clone()));
                self.due.push(ItemChange {
                    kind: ItemKind::Taint,
                    key: identity,
                    before: Some(taint.value.clone()),
                    after: None,
                    is_owned: false,
                });
            }
        }
    }

    /// Returns `seen`, updated with the result of this comparison.
    pub fn updated_provenance(&self, seen: &Provenance) -> Provenance {
        let held: Vec<_> = self.held.iter().map(|(change, _)| change).collect();
        past_provenance::update(seen, &self.target.desired, &self.due, &held)
    }

    fn hold(&mut self, change: ItemChange, reason: HoldReason) {
        let scope = HoldScope::one_key(change.kind, &change.key);
        self.record_held(change, self.holds().len());
        self.target.desired.holds.push(Hold { scope, reason });
    }

    fn record_held(&mut self, change: ItemChange, index: usize) {
        self.target.held.insert((change.kind, change.key.clone()));
        self.held.push((change, index));
    }
}

/// The positions of holds by the keys that they name, so that a change is not compared with the
/// hold of each of thousands of rules.
#[derive(Default)]
struct HoldIndex {
    by_key: HashMap<KeyId, Vec<usize>>,
    /// The holds that may cover keys which they do not name.
    general: Vec<usize>,
}

impl HoldIndex {
    fn new(holds: &[Hold]) -> Self {
        let mut index = Self::default();
        for (position, hold) in holds.iter().enumerate() {
            match &hold.scope {
                HoldScope::Output { keys, .. } if keys.iter().all(|(_, key)| key.is_one_key()) => {
                    for (kind, key) in keys {
                        let id = KeyId::new(*kind, key.as_str());
                        index.by_key.entry(id).or_default().push(position);
                    }
                }
                _ => index.general.push(position),
            }
        }
        index
    }

    /// The first position of a hold that `covers` a change of `key`.
    fn first(&self, key: KeyId, covers: impl Fn(usize) -> bool) -> Option<usize> {
        let lists = self.by_key.get(&key).into_iter().chain([&self.general]);
        let first_in = |list: &Vec<usize>| list.iter().copied().find(|&at| covers(at));
        lists.filter_map(first_in).min()
    }
}

/// What the patches of [`super::diff`] would change, on both endpoints.
fn changes(node: &NodeView, target: &Target, tracking: &Tracking) -> Vec<ItemChange> {
    let of_kind = |kind| reconcile(kind, node, target, tracking).0;
    ItemKind::ALL.into_iter().flat_map(of_kind).collect()
}

/// Why nodemark must not make `change`, if there is a reason.
fn why_not_allowed(
    change: &ItemChange,
    asked: &Provenance,
    constraints: WriteConstraints<'_>,
) -> Option<HoldReason> {
    if change.after.is_some() {
        let is_foreign = change.before.is_some() && !change.is_owned;
        return (is_foreign && !constraints.overwrite).then_some(HoldReason::Foreign);
    }
    // Anyone who can edit the Node can list any key as ours. So a key that the filters refuse is
    // removed only if this master has seen it published, or if an input still asks for it and only
    // the admin's config excludes it.
    let refusal = constraints.policy.permits(change.kind, &change.key).err()?;
    let is_in = |provenance: &Provenance| provenance.of(change.id()).next().is_some();
    let is_by_config = matches!(
        refusal,
        DropCause::Denied | DropCause::Unlisted | DropCause::Disabled(_)
    );
    let is_ours = is_in(constraints.past_provenance) || (is_by_config && is_in(asked));
    (!is_ours).then(|| HoldReason::NotPermitted(refusal.to_string()))
}
