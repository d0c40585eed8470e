//! Keeps track of which inputs gave the keys that a Node has. Holds use this as evidence.

use std::collections::{BTreeMap, BTreeSet};

use crate::rules::{
    desired::Desired,
    holds::{HoldScope, ItemChange},
    provenance::{Input, KeyId, Provenance},
};

/// Updates `seen`, the record of which inputs gave the Node's keys, after a comparison with
/// `desired`.
///
/// `due` and `held` together are all the differences. The old record is kept for a key that has yet
/// to be changed or removed, and for every key of an input that is under a hold.
pub fn update(
    seen: &Provenance,
    desired: &Desired,
    due: &[ItemChange],
    held: &[&ItemChange],
) -> Provenance {
    let changes = due.iter().chain(held.iter().copied());
    let outdated = changes.filter(|change| change.before.is_some());
    let outdated = sorted(outdated.map(ItemChange::id).collect());
    let held = sorted(held.iter().map(|change| change.id()).collect());
    let published = desired.keys().map(|(kind, key)| KeyId::new(kind, &key));
    let published = sorted(published.collect());
    let has = |keys: &[KeyId], key| keys.binary_search(&key).is_ok();
    // A hold of one rule extends to every rule of that name. There may be thousands of those, so
    // they are looked up by name.
    let (mut held_rules, mut held_inputs) = (BTreeSet::new(), BTreeSet::new());
    for hold in &desired.holds {
        match &hold.scope {
            HoldScope::Output {
                input: Input::Rule { rule, .. },
                ..
            } if !rule.is_empty() => held_rules.insert(rule),
            HoldScope::Output { input, .. } => held_inputs.insert(input),
            _ => false,
        };
    }
    let is_under_hold = |producer: &Input| {
        matches!(producer, Input::Rule { rule, .. } if held_rules.contains(rule))
            || (held_inputs.iter()).any(|it| it.includes(producer) || it.may_replace(producer))
    };

    let kept = seen.select(|key, producer| {
        has(&outdated, key) || (has(&published, key) && is_under_hold(producer))
    });
    let fresh = (desired.provenance).select(|key, _| has(&published, key) && !has(&held, key));
    let mut merged = BTreeMap::<_, Vec<_>>::new();
    for (input, mut keys) in kept.chain(fresh) {
        merged.entry(input).or_default().append(&mut keys);
    }
    Provenance::new(
        merged
            .into_iter()
            .map(|(input, keys)| (input, sorted(keys))),
    )
}

fn sorted(mut keys: Vec<KeyId>) -> Vec<KeyId> {
    keys.sort_unstable();
    keys.dedup();
    keys
}
