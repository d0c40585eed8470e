//! Computes a node's desired state from its report, its NodeFeatures and the rules.

mod contribution;
mod size;

use std::{collections::BTreeMap, fmt};

pub use self::{
    contribution::{Contribution, merged_features},
    size::{MAX_BYTES, item_bytes},
};
use super::{
    budget::OverBudget,
    engine::{self, Evaluation, MatchedRule, RuleSet, Traces},
    error::RuleError,
    filter::{self, DropCause, ItemKind, Policy},
    holds::{Hold, HoldReason, HoldScope},
    provenance::{Input, KeyId, Provenance, Rank},
    quantity::Quantity,
};
use crate::{
    api::nfd::Taint,
    features::{Attributes, key_pattern::KeyPattern, names},
    text,
};

/// Looks up the value that the Node currently has for a key.
pub type CurrentValue<'a> = &'a dyn Fn(ItemKind, &str) -> Option<&'a str>;

/// The [`CurrentValue`] to use when there is no Node.
pub const NOTHING_PRESENT: CurrentValue<'static> = &|_, _| None;

/// What a Node should have, and why some of the requested items are left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub labels: Attributes,
    pub annotations: Attributes,
    pub resources: BTreeMap<String, Quantity>,
    /// In rule order. No two have the same key and effect.
    pub taints: Vec<Taint>,
    /// The holds of inputs that are unknown or broken.
    pub holds: Vec<Hold>,
    /// Which inputs ask for each key, whether it is published or dropped.
    pub provenance: Provenance,
    pub dropped: Vec<Dropped>,
    pub errors: Vec<RuleError>,
    /// The objects that ran and passed their budget on this node. Each has an error and a hold.
    pub over_budget: Vec<(String, OverBudget)>,
}

/// One item that was asked for, and is not published.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dropped {
    pub kind: ItemKind,
    pub key: String,
    pub cause: DropCause,
    /// The input that asked for the invalid item. `None` if the admin's config dropped a valid one.
    pub culprit: Option<Input>,
}

impl Dropped {
    /// Converts this to an error of the rule that asked for the item, if a rule is at fault.
    pub fn rule_error(&self) -> Option<RuleError> {
        let Some(Input::Rule { object, rule }) = self.culprit.clone() else {
            return None;
        };
        Some(RuleError {
            object,
            rule,
            cause: self.to_string(),
        })
    }

    fn reason(&self) -> HoldReason {
        match (self.rule_error(), &self.culprit) {
            (Some(error), _) => HoldReason::BrokenRule(error),
            (None, Some(Input::NodeFeature(name))) => {
                HoldReason::InvalidNodeFeature(format!("NodeFeature {name}: {self}"))
            }
            (None, _) => HoldReason::Worker(self.to_string()),
        }
    }
}

impl fmt::Display for Dropped {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = text::escape(&text::shorten(&self.key, 320));
        write!(
            formatter,
            "{} {key} is dropped: {}",
            self.kind.name(),
            self.cause
        )
    }
}

/// Computes the desired state. Later contributions override earlier ones, and rules override all
/// contributions.
pub fn compute<'a>(
    contributions: &[Contribution<'_>],
    rules: impl IntoIterator<Item = &'a RuleSet>,
    policy: &Policy,
    present: CurrentValue<'_>,
) -> Desired {
    compute_traced(contributions, rules, policy, present, None)
}

/// Like [`compute`], and records the result of each rule in `traces`.
pub(super) fn compute_traced<'a>(
    contributions: &[Contribution<'_>],
    rules: impl IntoIterator<Item = &'a RuleSet>,
    policy: &Policy,
    present: CurrentValue<'_>,
    traces: Traces<'_, 'a>,
) -> Desired {
    let auto_prefix = !policy.bare_keys;
    let mut desired = Desired::default();
    let (mut labels, mut given) = (Attributes::new(), Vec::new());
    for contribution in contributions {
        labels.append(&mut match contribution.labels {
            Some(asked) if auto_prefix => {
                names::qualify_all(asked.iter(), |key| asked.get(key).is_some()).collect()
            }
            Some(asked) => asked.unpack(),
            None => Attributes::new(),
        });
        let first = given.len();
        given.extend(contribution.keys_by_input());
        (desired.holds).extend(contribution.holds(&(first..given.len()), auto_prefix));
    }

    let features = merged_features(contributions);
    let (mut output, matches) = engine::evaluate(rules, &features, auto_prefix, traces);
    let first_rule = given.len();
    for mut hold in output.holds.drain(..) {
        if let HoldScope::Output { rank, .. } = &mut hold.scope {
            *rank += first_rule;
        }
        desired.holds.push(hold);
    }
    desired.provenance = Provenance::new(given.into_iter().chain(matches.iter().map(keys_of_rule)));
    desired.errors = std::mem::take(&mut output.errors);
    desired.over_budget = std::mem::take(&mut output.over_budget);
    labels.extend(output.labels);
    output.labels = labels;

    let mut item_filter = ItemFilter {
        policy,
        desired: &mut desired,
        matches: &matches,
        first_rule,
        former_keys: BTreeMap::new(),
    };
    item_filter.filter_all(output);
    desired.enforce_size_limit(present);
    desired
}

fn keys_of_rule(matched: &MatchedRule<'_>) -> (Input, Vec<KeyId>) {
    let MatchedRule { rule, labels, .. } = matched;
    let taints = rule.taints.iter();
    let mut keys: Vec<_> = (taints.map(|it| KeyId::new(ItemKind::Taint, &it.identity()))).collect();
    for (kind, items) in [
        (ItemKind::Label, labels),
        (ItemKind::Annotation, &rule.annotations),
        (ItemKind::Resource, &rule.resources),
    ] {
        keys.extend(items.keys().map(|key| KeyId::new(kind, key)));
    }
    (matched.input(), keys)
}

/// Moves the items that may be published into `desired`, and records the others as dropped. An
/// invalid item does not affect any other.
struct ItemFilter<'a> {
    policy: &'a Policy,
    desired: &'a mut Desired,
    matches: &'a [MatchedRule<'a>],
    /// The rank of the first of `matches`.
    first_rule: Rank,
    /// By rank, the keys of a rule's earlier versions that no hold has yet. Each is held only once,
    /// since a rule may have thousands of invalid items.
    former_keys: BTreeMap<Rank, Vec<(ItemKind, KeyPattern)>>,
}

impl ItemFilter<'_> {
    fn filter_all(&mut self, asked: Evaluation) {
        let policy = self.policy;
        let resolve = |value: &str| {
            let found = engine::resolve(value, &asked.features);
            found
                .map_err(|error| DropCause::Unresolved(error.to_string()))
                .map(str::to_owned)
        };
        self.desired.labels = self.filter_items(ItemKind::Label, asked.labels, |key, value| {
            if !value.starts_with('@') {
                return policy.check_label(key, value);
            }
            let resolved = resolve(value)?;
            policy
                .check_label(key, &resolved)
                .map(|()| *value = resolved)
        });
        self.desired.annotations =
            self.filter_items(ItemKind::Annotation, asked.annotations, |key, value| {
                filter::check_annotation(key, value)
            });
        let mut resources = BTreeMap::new();
        self.filter_items(ItemKind::Resource, asked.resources, |key, value| {
            resources.insert(key.into(), filter::check_resource(key, &resolve(value)?)?);
            Ok(())
        });
        self.desired.resources = resources;
        if !policy.disabled.contains(&ItemKind::Taint) {
            self.filter_taints();
        }
    }

    /// Returns the items that pass `check`, which may replace their values.
    fn filter_items(
        &mut self,
        kind: ItemKind,
        mut items: Attributes,
        mut check: impl FnMut(&str, &mut String) -> Result<(), DropCause>,
    ) -> Attributes {
        if self.policy.disabled.contains(&kind) {
            items.clear();
        }
        items.retain(|key, value| {
            let Err(cause) = check(key, value) else {
                return true;
            };
            let rank = self.desired.provenance.winner(kind, key);
            let culprit = rank.map(|(rank, input)| (rank, input.clone()));
            // The value behind a well-formed `@` reference is the node's data. If that is
            // invalid, the rule is not at fault, and so nothing is held.
            let is_data = kind != ItemKind::Annotation
                && engine::is_reference(value)
                && self.policy.permits(kind, key).is_ok();
            let held = (!is_data).then(|| KeyPattern::new(key));
            self.drop_item(kind, key.clone(), cause, culprit, held);
            false
        });
        items
    }

    /// Each taint is checked first, so that an invalid one does not override an earlier valid one.
    fn filter_taints(&mut self) {
        let mut positions = BTreeMap::new();
        for (rank, matched) in (self.first_rule..).zip(self.matches) {
            for written in &matched.rule.taints {
                match filter::check_taint(written.clone()) {
                    Ok(taint) => {
                        let taints = &mut self.desired.taints;
                        let position = *positions.entry(taint.identity()).or_insert(taints.len());
                        match taints.get_mut(position) {
                            Some(earlier) => *earlier = taint,
                            None => taints.push(taint),
                        }
                    }
                    Err(cause) => {
                        let (culprit, held) =
                            ((rank, matched.input()), engine::taint_pattern(written));
                        self.drop_item(
                            ItemKind::Taint,
                            written.to_string(),
                            cause,
                            Some(culprit),
                            Some(held),
                        );
                    }
                }
            }
        }
    }

    /// Records a dropped item. If its input is at fault, this also puts a hold on `held`, and on
    /// the keys that earlier versions of the same rule gave.
    fn drop_item(
        &mut self,
        kind: ItemKind,
        key: String,
        cause: DropCause,
        culprit: Option<(Rank, Input)>,
        held: Option<KeyPattern>,
    ) {
        let culprit = culprit.filter(|_| cause.is_mistake());
        let dropped = Dropped {
            kind,
            key,
            culprit: culprit.clone().map(|(_, input)| input),
            cause,
        };
        if let (Some((rank, input)), Some(held)) = (culprit, held) {
            let matched = (rank.checked_sub(self.first_rule)).and_then(|it| self.matches.get(it));
            let former = self.former_keys.entry(rank).or_insert_with(|| {
                let outputs = matched.map(MatchedRule::former_outputs).unwrap_or_default();
                outputs.on_node(!self.policy.bare_keys)
            });
            let keys = if matches!(dropped.cause, DropCause::Reserved | DropCause::Bare) {
                // Only the namespace is wrong, so the item can only be meant to replace a key of
                // the same name.
                let name = names::split(held.as_str()).1;
                let is_replaced = |(of, key): &mut (_, KeyPattern)| {
                    *of == kind && names::split(key.as_str()).1 == name
                };
                former.extract_if(.., is_replaced).collect()
            } else {
                former.drain(..).chain([(kind, held)]).collect()
            };
            self.desired.holds.push(Hold {
                scope: HoldScope::Output { input, keys, rank },
                reason: dropped.reason(),
            });
        }
        self.desired.dropped.push(dropped);
    }
}

impl Desired {
    /// Whether the two have the same items, and holds for the same reasons.
    pub fn has_same_output(&self, other: &Self) -> bool {
        self.labels == other.labels
            && self.annotations == other.annotations
            && self.resources == other.resources
            && self.taints == other.taints
            && self
                .holds
                .iter()
                .map(|it| &it.reason)
                .eq(other.holds.iter().map(|it| &it.reason))
    }

    /// The desired value of one item. A taint's `key` is `key:Effect`.
    pub fn value(&self, kind: ItemKind, key: &str) -> Option<String> {
        match kind {
            ItemKind::Label => self.labels.get(key).cloned(),
            ItemKind::Annotation => self.annotations.get(key).cloned(),
            ItemKind::Resource => self.resources.get(key).map(ToString::to_string),
            ItemKind::Taint => (self.taints.iter())
                .find(|taint| key.rsplit_once(':') == Some((&taint.key, &taint.effect)))
                .map(|taint| taint.value.clone()),
        }
    }

    /// One line for each unknown input, dropped item and rule error.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let unknown = self.holds.iter().filter(|hold| hold.reason.is_unknown());
        let dropped = self.dropped.iter().map(|dropped| {
            let error = dropped.rule_error();
            error.map_or_else(|| dropped.to_string(), |error| error.to_string())
        });
        (unknown.map(|hold| hold.reason.to_string()))
            .chain(dropped)
            .chain(self.errors.iter().map(RuleError::to_string))
    }
}
