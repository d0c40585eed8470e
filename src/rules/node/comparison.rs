//! Compares a Node with what it should be, and sorts the differences into those that are due and
//! those that a hold keeps back.

use super::{NodeView, ReportSource, Target, Tracking, diff::reconcile};
use crate::rules::{
    desired::Desired,
    filter::{DropCause, ItemKind, Policy},
    holds::{self, Hold, HoldReason, HoldScope, ItemChange},
    provenance::Provenance,
};

/// What decides, beside the desired state's own holds, whether a change may be made.
#[derive(Clone, Copy)]
pub struct WriteConstraints<'a> {
    pub policy: &'a Policy,
    /// Whether a value that someone else has set may be replaced.
    pub overwrite: bool,
    /// Who has been seen to give the Node's keys.
    pub seen: &'a Provenance,
}

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// For [`super::diff`]. The one list of holds is `target.desired.holds`.
    pub target: Target,
    pub due: Vec<ItemChange>,
    /// Each with the place of its hold in the list.
    held: Vec<(ItemChange, usize)>,
}

impl Comparison {
    pub fn new(
        node: &NodeView,
        desired: Desired,
        report_source: ReportSource,
        tracking: &Tracking,
        limits: WriteConstraints<'_>,
    ) -> Self {
        let mut comparison = Self::default();
        (comparison.target.desired, comparison.target.report_source) = (desired, report_source);
        let of_inputs = comparison.holds().len();
        for change in changes(node, &comparison.target, tracking) {
            let Desired {
                holds, provenance, ..
            } = &comparison.target.desired;
            let covers = |hold: &Hold| hold.scope.covers(&change, provenance, limits.seen);
            if let Some(place) = holds[..of_inputs].iter().position(covers) {
                comparison.keep_back(change, place);
            } else if let Some(reason) = objection(&change, provenance, limits) {
                comparison.hold(change, reason);
            } else {
                comparison.due.push(change);
            }
        }
        comparison
    }

    /// For a node of which too little is known to change anything.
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
        (self.held.iter()).map(|(change, place)| (change, &self.holds()[*place]))
    }

    /// Each hold, and how many changes it keeps back.
    pub fn holds_with_counts(&self) -> impl Iterator<Item = (&Hold, usize)> {
        let mut counts = vec![0; self.holds().len()];
        for (_, place) in &self.held {
            counts[*place] += 1;
        }
        self.holds().iter().zip(counts)
    }

    /// Adds a hold on one key. Any change of it that was due now waits.
    pub fn hold_key(&mut self, kind: ItemKind, key: &str, reason: HoldReason) {
        match (self.due.iter()).position(|it| it.kind == kind && it.key == key) {
            Some(place) => {
                let change = self.due.remove(place);
                self.hold(change, reason);
            }
            None => self.target.desired.holds.push(Hold {
                scope: HoldScope::Key(kind, key.into()),
                reason,
            }),
        }
    }

    /// Makes the removal of the startup taint `key` due. It joins the next patch only if `is_next`.
    pub fn lift(&mut self, node: &NodeView, key: &str, is_next: bool) {
        let wanted = &self.target.desired.taints;
        // One that a rule asks for would only come back.
        let is_wanted = |identity: &String| wanted.iter().any(|it| it.identity() == *identity);
        for taint in node.taints.iter().filter(|taint| taint.key == key) {
            let identity = taint.identity();
            if !is_wanted(&identity) && !self.due.iter().any(|it| it.key == identity) {
                self.target.lifted.extend(is_next.then(|| identity.clone()));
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

    /// Who is known to have given the Node's keys from now on.
    pub fn remember(&self, seen: &Provenance) -> Provenance {
        let held: Vec<_> = self.held.iter().map(|(change, _)| change).collect();
        holds::remember(seen, &self.target.desired, &self.due, &held)
    }

    fn hold(&mut self, change: ItemChange, reason: HoldReason) {
        let scope = HoldScope::Key(change.kind, change.key.clone());
        self.keep_back(change, self.holds().len());
        self.target.desired.holds.push(Hold { scope, reason });
    }

    fn keep_back(&mut self, change: ItemChange, place: usize) {
        self.target.held.insert((change.kind, change.key.clone()));
        self.held.push((change, place));
    }
}

/// What the patches of [`super::diff`] would change, on both endpoints.
fn changes(node: &NodeView, target: &Target, tracking: &Tracking) -> Vec<ItemChange> {
    let of_kind = |kind| reconcile(kind, node, target, tracking).0;
    ItemKind::ALL.into_iter().flat_map(of_kind).collect()
}

/// Why a change is not nodemark's to make.
fn objection(
    change: &ItemChange,
    asked: &Provenance,
    limits: WriteConstraints<'_>,
) -> Option<HoldReason> {
    if change.after.is_some() {
        let is_foreign = change.before.is_some() && !change.is_owned;
        return (is_foreign && !limits.overwrite).then_some(HoldReason::Foreign);
    }
    // Anyone who may edit the Node can list any key as ours. So one that the filters refuse goes only
    // if it was seen to pass them, or if it is the admin's config that drops what an input asks for.
    let refusal = limits.policy.permits(change.kind, &change.key).err()?;
    let is_in = |provenance: &Provenance| provenance.of(change.id()).next().is_some();
    let is_by_config = matches!(
        refusal,
        DropCause::Denied | DropCause::Unlisted | DropCause::Disabled(_)
    );
    let is_ours = is_in(limits.seen) || (is_by_config && is_in(asked));
    (!is_ours).then(|| HoldReason::NotPermitted(refusal.to_string()))
}
