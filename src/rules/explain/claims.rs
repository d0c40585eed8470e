//! Who asks for what: each worker's, NodeFeature's and rule's wishes, as claims.

use super::LabelSource;
use crate::{
    api::v1::Claim,
    features::{Attributes, Origin, origins},
    rules::{
        engine::{End, Trace},
        filter::{self, ItemKind},
    },
    text,
};

pub const APPLIED: &str = "applied";
pub const OVERRIDDEN: &str = "overridden";
pub const DROPPED: &str = "dropped";

/// A claim to a key as it is written. One that is still in the running is [`OVERRIDDEN`] until it
/// turns out to be the last.
pub type Wish = (ItemKind, String, Claim);

pub fn of_party(party: &LabelSource<'_>) -> Vec<Wish> {
    let told = party.origins.map(|set| origins::unpack(set, party.labels));
    let mut all = told.unwrap_or_default();
    // The labels are what counts. An older worker tells no origins, and any may tell them wrong.
    all.retain(|origin| origin.rejection.is_some() || party.labels.get(&origin.key).is_some());
    let last_words: Attributes = (all.iter().filter(|origin| origin.rejection.is_none()))
        .filter_map(|origin| Some((origin.key.clone(), origin.value.clone()?)))
        .collect();
    for (key, value) in party.labels.iter() {
        if last_words.get(key).is_none_or(|last| last != value) {
            all.push(Origin {
                source: party.name.clone(),
                key: key.into(),
                value: Some(value.into()),
                rejection: party.ignored.map(|why| (DROPPED.into(), why.into())),
            });
        }
    }
    let wish = |origin: Origin| {
        let (outcome, reason) = origin
            .rejection
            .unwrap_or((OVERRIDDEN.into(), String::new()));
        let claim = Claim {
            source: origin.source,
            value: origin.value,
            outcome,
            reason,
            terms: Vec::new(),
        };
        (ItemKind::Label, origin.key, claim)
    };
    all.into_iter().map(wish).collect()
}

pub fn of_rule(trace: &Trace<'_>) -> Vec<Wish> {
    let (rule, blank) = (trace.rule, blank(trace));
    let with_value = |value: &String| Claim {
        value: Some(text::shorten(value, 1100)),
        ..blank.clone()
    };
    let labels = match &trace.end {
        End::Matched(labels) => labels,
        _ => &rule.labels.fixed,
    };
    let mut wishes = Vec::new();
    for (kind, items) in [
        (ItemKind::Label, labels),
        (ItemKind::Annotation, &rule.annotations),
        (ItemKind::Resource, &rule.resources),
    ] {
        wishes.extend(
            items
                .iter()
                .map(|(key, value)| (kind, key.clone(), with_value(value))),
        );
    }
    for taint in &rule.taints {
        let mut claim = with_value(&taint.value);
        // Unlike the other kinds, a taint is checked before it can override another.
        if let (End::Matched(_), Err(refusal)) = (&trace.end, filter::check_taint(taint.clone())) {
            (claim.outcome, claim.reason) = (DROPPED.into(), refusal.to_string());
        }
        wishes.push((ItemKind::Taint, taint.identity(), claim));
    }
    wishes
}

/// The claim of a rule that does not give the label `key`, but whose template looks as if it could.
pub fn of_template(trace: &Trace<'_>, spellings: &[&str]) -> Option<Claim> {
    let labels = &trace.rule.labels;
    let given = match &trace.end {
        End::Matched(given) => given,
        _ => &labels.fixed,
    };
    if spellings.iter().any(|&key| given.contains_key(key))
        || !spellings.iter().any(|key| labels.might_print(key))
    {
        return None;
    }
    let mut claim = blank(trace);
    if matches!(trace.end, End::Matched(_)) {
        claim.outcome = "unmatched".into();
        claim.reason = "the rule matches, but its template does not print this key".into();
    }
    Some(claim)
}

/// What all claims of one rule have in common.
fn blank(Trace { set, rule, end }: &Trace<'_>) -> Claim {
    const MAX_TERMS: usize = 16;
    let (outcome, reason) = end.rejection().unwrap_or((OVERRIDDEN, String::new()));
    Claim {
        source: format!(
            "rule \"{}\" ({})",
            text::shorten(&rule.name, 120),
            set.name()
        ),
        value: None,
        outcome: outcome.into(),
        reason,
        terms: match end {
            End::Missed(terms) => terms.iter().take(MAX_TERMS).cloned().collect(),
            _ => Vec::new(),
        },
    }
}
