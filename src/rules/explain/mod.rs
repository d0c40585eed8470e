//! Explains why a node has each item, or does not. The decisions come from one traced run of
//! [`desired::compute`], so they cannot differ from what the master writes.

mod claims;
mod item;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

pub use self::{
    claims::LabelSource,
    item::{ExplainedItem, ItemClaim, ItemState},
};
use super::{
    desired::{self, Contribution, CurrentValue, Desired},
    engine::{RuleSet, RuleTrace},
    filter::{DropCause, ItemKind, Policy},
};
use crate::{
    api::nfd::Taint,
    features::{
        ClaimOutcome,
        names::{self, FEATURE_NAMESPACE},
    },
    text,
};

/// The reason shown when the config excludes the labels of a third party's NodeFeature.
pub const LABELS_DENIED: &str = "restrictions.denyNodeFeatureLabels is set";

/// The key that a user asked about is unknown to the node and to every input.
#[derive(Debug, thiserror::Error)]
#[error("nothing on the node is named \"{key}\", and no source or rule asks for it{hint}")]
pub struct KeyNotFound {
    key: String,
    hint: String,
}

/// An explanation of every item that some input asks for on one node, or might ask for.
#[derive(Default)]
pub struct Explanation<'a> {
    desired: Desired,
    /// The items, with states as if the Node were up to date and had nothing else. The master
    /// corrects the states from the real Node.
    pub items: BTreeMap<(ItemKind, String), ExplainedItem>,
    traces: Vec<RuleTrace<'a>>,
    bare_keys: bool,
}

impl<'a> Explanation<'a> {
    /// `label_sources` has an entry for each of `contributions`, in the same order, and also
    /// entries for any sources that are ignored.
    pub fn new(
        contributions: &[Contribution<'_>],
        label_sources: &[LabelSource<'_>],
        rules: impl IntoIterator<Item = &'a RuleSet>,
        policy: &Policy,
        present: CurrentValue<'_>,
    ) -> Self {
        let mut traces = Vec::new();
        let mut explanation = Self {
            desired: desired::compute_traced(
                contributions,
                rules,
                policy,
                present,
                Some(&mut traces),
            ),
            bare_keys: policy.bare_keys,
            ..Self::default()
        };
        let label_sources = label_sources.iter().map(claims::of_label_source);
        for mut of_input in label_sources.chain(traces.iter().map(claims::of_rule)) {
            // A key with an explicit namespace overrides the same key without one.
            of_input.sort_by_key(|(_, key, _)| key.contains('/'));
            for (kind, key, claim) in of_input {
                let key = explanation.full_key(kind, &key);
                explanation.item(kind, &key).claims.push(claim);
            }
        }
        explanation.traces = traces;
        explanation.resolve_claims(policy);
        explanation
    }

    /// The entry for an item. A new entry starts as [`ItemState::Absent`].
    pub fn item(&mut self, kind: ItemKind, key: &str) -> &mut ExplainedItem {
        let absent = || ExplainedItem::absent(kind, key);
        self.items.entry((kind, key.into())).or_insert_with(absent)
    }

    /// Whether `asked` refers to `key`. Users may omit the feature namespace, or a taint's effect.
    pub fn refers_to(kind: ItemKind, key: &str, asked: &str) -> bool {
        key == asked
            || match kind {
                ItemKind::Taint => Taint::split_identity(key).0 == asked,
                _ => names::split(key) == (Some(FEATURE_NAMESPACE), asked),
            }
    }

    /// Returns all items, or only those that `asked` refers to.
    pub fn finish(mut self, asked: Option<&str>) -> Result<Vec<ExplainedItem>, KeyNotFound> {
        if let Some(asked) = asked {
            let all = std::mem::take(&mut self.items).into_iter();
            let (matching, others): (BTreeMap<_, _>, _) =
                all.partition(|((kind, key), _)| Self::refers_to(*kind, key, asked));
            self.items = matching;
            if self.items.is_empty() {
                let hint = names::hint(asked, others.keys().map(|(_, key)| key.as_str()));
                return self.explain_unnamed_key(asked, hint);
            }
        }
        self.add_template_claims();
        Ok(self.items.into_values().collect())
    }

    /// Explains a key that no input names, by listing the templates that could print it.
    fn explain_unnamed_key(
        mut self,
        asked: &str,
        hint: String,
    ) -> Result<Vec<ExplainedItem>, KeyNotFound> {
        let key = self.full_key(ItemKind::Label, asked);
        self.item(ItemKind::Label, &key).reason = format!("only a template could give it{hint}");
        self.add_template_claims();
        if self.items.values().all(|item| item.claims.is_empty()) {
            let key = text::escape(&text::shorten(asked, 320));
            return Err(KeyNotFound { key, hint });
        }
        Ok(self.items.into_values().collect())
    }

    /// For each label that no input gives, adds a claim for each template that could print its key.
    fn add_template_claims(&mut self) {
        for ((kind, key), item) in &mut self.items {
            if *kind != ItemKind::Label || item.wanted.is_some() {
                continue;
            }
            let spellings = match names::split(key) {
                (Some(FEATURE_NAMESPACE), name) if !self.bare_keys => [key.as_str(), name],
                _ => [key.as_str(); 2],
            };
            let traces = self.traces.iter();
            item.claims
                .extend(traces.filter_map(|trace| claims::of_template(trace, &spellings)));
        }
    }

    fn full_key(&self, kind: ItemKind, key: &str) -> String {
        if self.bare_keys || kind == ItemKind::Taint {
            key.into()
        } else {
            names::qualify(key)
        }
    }

    /// Marks the last competing claim to each item as applied or dropped, according to `desired`.
    fn resolve_claims(&mut self, policy: &Policy) {
        let desired = &self.desired;
        let refusals: BTreeMap<_, _> = (desired.dropped.iter())
            .map(|dropped| ((dropped.kind, dropped.key.as_str()), &dropped.cause))
            .collect();
        for ((kind, key), item) in &mut self.items {
            let mut claims = item.claims.iter_mut();
            let Some(last) = claims.rfind(|claim| claim.outcome == ClaimOutcome::Overridden) else {
                continue;
            };
            item.wanted = desired.value(*kind, key);
            if item.wanted.is_some() {
                last.outcome = ClaimOutcome::Applied;
                item.state = ItemState::Set;
                item.source.clone_from(&last.source);
                item.value.clone_from(&item.wanted);
                continue;
            }
            last.outcome = ClaimOutcome::Dropped;
            last.reason = match refusals.get(&(*kind, key.as_str())) {
                _ if policy.disabled.contains(kind) => kind.why_disabled().into(),
                Some(cause) if !matches!(cause, DropCause::TooMuch { .. }) => cause.to_string(),
                // When an input is dropped for its size, `desired.dropped` lists only one of its
                // items.
                _ => "with the rest from the same source, it is too much for one Node".into(),
            };
        }
    }
}
