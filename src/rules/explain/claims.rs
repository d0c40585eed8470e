//! Turns what workers, NodeFeatures and rules ask for into claims.
//!
//! A claim that is not rejected starts as [`ClaimOutcome::Overridden`]. Once all claims to an item
//! are collected, the last such claim is marked as applied or dropped.

use super::item::ItemClaim;
use crate::{
    features::{Attributes, ClaimOutcome, FeatureSet, Origin, Packed, Rejection, origins},
    rules::{
        engine::{RuleResult, RuleTrace},
        filter::{self, ItemKind},
    },
    text,
};

/// A worker or a NodeFeature that asks for labels.
pub struct LabelSource<'a> {
    pub name: String,
    pub labels: &'a Packed,
    /// The worker's record of where its labels are from. See [`origins`].
    pub origins: Option<&'a FeatureSet>,
    /// Set if all of its labels are ignored, to the reason.
    pub ignored: Option<&'static str>,
}

/// A claim, with the kind and key of its item. No namespace has been added to the key.
pub type KeyedClaim = (ItemKind, String, ItemClaim);

/// The claims of a worker's sources, rules and files, or those of a NodeFeature.
pub fn of_label_source(source: &LabelSource<'_>) -> Vec<KeyedClaim> {
    let reported = source
        .origins
        .map(|set| origins::unpack(set, source.labels));
    let mut all = reported.unwrap_or_default();
    // The labels are authoritative, because origins may be missing or wrong. So origins of labels
    // that are not there are removed, and each label that no origin explains is given one.
    all.retain(|origin| origin.rejection.is_some() || source.labels.get(&origin.key).is_some());
    let final_values: Attributes = (all.iter().filter(|origin| origin.rejection.is_none()))
        .filter_map(|origin| Some((origin.key.clone(), origin.value.clone()?)))
        .collect();
    for (key, value) in source.labels.iter() {
        if final_values.get(key).is_none_or(|last| last != value) {
            all.push(Origin {
                source: source.name.clone(),
                key: key.into(),
                value: Some(value.into()),
                rejection: source.ignored.map(Rejection::dropped),
            });
        }
    }
    let keyed = |origin: Origin| {
        let claim = ItemClaim {
            value: origin.value,
            ..new_claim(origin.source, origin.rejection)
        };
        (ItemKind::Label, origin.key, claim)
    };
    all.into_iter().map(keyed).collect()
}

/// The claims of one rule, whether or not it matched.
pub fn of_rule(trace: &RuleTrace<'_>) -> Vec<KeyedClaim> {
    let (rule, base) = (trace.rule, base_claim(trace));
    let with_value = |value: &String| ItemClaim {
        value: Some(text::shorten(value, 1100)),
        ..base.clone()
    };
    let labels = match &trace.result {
        RuleResult::Matched(labels) => labels,
        _ => &rule.labels.fixed,
    };
    let mut claims = Vec::new();
    for (kind, items) in [
        (ItemKind::Label, labels),
        (ItemKind::Annotation, &rule.annotations),
        (ItemKind::Resource, &rule.resources),
    ] {
        claims.extend(
            items
                .iter()
                .map(|(key, value)| (kind, key.clone(), with_value(value))),
        );
    }
    for taint in &rule.taints {
        let mut claim = with_value(&taint.value);
        // Unlike the other kinds, a taint is checked before it can override another.
        if let (RuleResult::Matched(_), Err(refusal)) =
            (&trace.result, filter::check_taint(taint.clone()))
        {
            (claim.outcome, claim.reason) = (ClaimOutcome::Dropped, refusal.to_string());
        }
        claims.push((ItemKind::Taint, taint.identity(), claim));
    }
    claims
}

/// The claim of a rule that does not give a label, although its template could print such a key.
/// `spellings` are the label's key with and without the feature namespace.
pub fn of_template(trace: &RuleTrace<'_>, spellings: &[&str]) -> Option<ItemClaim> {
    let labels = &trace.rule.labels;
    let given = match &trace.result {
        RuleResult::Matched(given) => given,
        _ => &labels.fixed,
    };
    if spellings.iter().any(|&key| given.contains_key(key))
        || !spellings.iter().any(|key| labels.might_print(key))
    {
        return None;
    }
    let mut claim = base_claim(trace);
    if matches!(trace.result, RuleResult::Matched(_)) {
        claim.outcome = ClaimOutcome::Unmatched;
        claim.reason = "the rule matches, but its template does not print this key".into();
    }
    Some(claim)
}

/// A claim with no value, and with the fields that all claims of one rule share.
fn base_claim(RuleTrace { set, rule, result }: &RuleTrace<'_>) -> ItemClaim {
    const MAX_TERMS: usize = 16;
    let name = text::shorten(&rule.name, 120);
    let source = format!("rule \"{name}\" ({})", set.name());
    ItemClaim {
        terms: match result {
            RuleResult::Unmatched(terms) => terms.iter().take(MAX_TERMS).cloned().collect(),
            _ => Vec::new(),
        },
        ..new_claim(source, result.rejection())
    }
}

fn new_claim(source: String, rejection: Option<Rejection>) -> ItemClaim {
    let (outcome, reason) = match rejection {
        Some(Rejection { outcome, reason }) => (outcome, reason),
        None => (ClaimOutcome::Overridden, String::new()),
    };
    ItemClaim {
        source,
        value: None,
        outcome,
        reason,
        terms: Vec::new(),
    }
}
