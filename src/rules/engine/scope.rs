//! What rules can read: a node's features, and the output of earlier rules.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    hash::{Hash, Hasher},
    sync::{Arc, Weak},
};

use super::{error::EvalError, meter::Meter, term::CompiledTerm};
use crate::{
    features::{Attributes, FeatureSet, Features, SetState, key_pattern::KeyPattern},
    text,
};

/// The set that holds the labels and vars of the rules that have run.
pub const MATCHED: &str = "rule.matched";
/// How much text is copied in one step.
const BYTES_PER_STEP: usize = 64;

/// Identifies a set by its address. The `Weak` keeps the address from being reused, and makes
/// `Arc::make_mut` move a set rather than change it in place, so equal IDs mean equal contents.
pub struct SetId(Weak<FeatureSet>);

impl PartialEq for SetId {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for SetId {}

impl Hash for SetId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

/// The set has no [`SetId`], so results that depend on it cannot be memoised.
pub struct NoSetId;

/// A node's features with [`MATCHED`] overlaid, so that adding to that set copies no other.
pub struct FeatureScope<'a> {
    features: &'a Features,
    /// The labels and vars of the rules so far. `None` until a rule has run without error.
    output: Option<Attributes>,
    /// The names that skipped or broken rules might have added to [`MATCHED`]. `None` if there has
    /// been no such rule.
    uncertain: Option<BTreeSet<KeyPattern>>,
}

impl<'a> FeatureScope<'a> {
    pub fn new(features: &'a Features) -> Self {
        Self {
            features,
            output: None,
            uncertain: None,
        }
    }

    /// Returns the set that `term` reads, or `None` if the node lacks it.
    pub fn read(
        &self,
        term: &CompiledTerm,
        meter: &Meter,
    ) -> Result<Option<Cow<'a, FeatureSet>>, EvalError> {
        let is_matched = term.set == MATCHED;
        if let Some(uncertain) = self.uncertain.as_ref().filter(|_| is_matched) {
            meter.work(uncertain.len() * term.name_count())?;
        }
        if let Some(why) = self.why_unknown(&term.set, |names| term.may_read(names)) {
            return Err(EvalError::Unknown(why));
        }
        let Some(output) = self.output.as_ref().filter(|_| is_matched) else {
            return Ok(self.features.get(&term.set).map(Cow::Borrowed));
        };
        // Copy only what the term reads, or a chain of rules would take quadratic time.
        let named = term.named_elements().map(|names| {
            let found = names.filter_map(|name| output.get_key_value(name));
            (found.map(|(name, value)| (name.clone(), value.clone()))).collect()
        });
        let set = self.as_set(named.as_ref().unwrap_or(output));
        meter.work(set.element_count() + set.text_bytes() / BYTES_PER_STEP)?;
        Ok(Some(Cow::Owned(set)))
    }

    /// Why the set `name` is unknown, if it is.
    ///
    /// `reads` tells whether the caller reads elements whose names match a pattern. [`MATCHED`] is
    /// unknown only to callers that read a name which a skipped or broken rule might have added.
    fn why_unknown(&self, name: &str, reads: impl Fn(&KeyPattern) -> bool) -> Option<String> {
        // Until a rule has run without error, it is not even known whether the set exists.
        let is_uncertain = |names: &BTreeSet<_>| self.output.is_none() || names.iter().any(&reads);
        match self.features.state_of(name) {
            SetState::Unknown(reason) => Some(format!("{name} could not be read: {reason}")),
            _ if name == MATCHED && self.uncertain.as_ref().is_some_and(is_uncertain) => Some(
                format!("it reads from {MATCHED} what a skipped or broken rule might have given"),
            ),
            _ => None,
        }
    }

    /// Identifies what [`Self::read`] returns for `name`, with `None` for an absent set. Nodes that
    /// share a set get the same ID. Unknown sets have none, and neither has [`MATCHED`], which
    /// changes as rules run.
    pub fn set_id(&self, name: &str) -> Result<Option<SetId>, NoSetId> {
        match self.features.state_of(name) {
            _ if name == MATCHED => Err(NoSetId),
            SetState::Absent => Ok(None),
            SetState::Found(set) => Ok(Some(SetId(Arc::downgrade(set)))),
            SetState::Unknown(_) => Err(NoSetId),
        }
    }

    pub fn instance_count(&self, name: &str) -> usize {
        let instances = self.features.get(name).and_then(|it| it.instances.as_ref());
        instances.map_or(0, Vec::len)
    }

    /// If `value` is an `@` value that refers to something unknown, returns why that is unknown.
    pub fn why_unresolvable(&self, value: &str) -> Option<String> {
        let (set, element) = split_reference(value)?;
        self.why_unknown(set, |names| names.matches(element))
    }

    /// Adds a rule's output to [`MATCHED`], and creates that set if it does not exist yet.
    pub fn add_output(&mut self, output: impl IntoIterator<Item = (String, String)>) {
        self.output.get_or_insert_default().extend(output);
    }

    /// Builds [`MATCHED`]. If a NodeFeature supplies a set of that name, the rules' output extends
    /// it.
    fn as_set(&self, output: &Attributes) -> FeatureSet {
        let mut set = self.features.get(MATCHED).cloned().unwrap_or_default();
        set.attributes = Some(set.attributes.unwrap_or_default().and(&output.into()));
        set
    }

    /// Records that [`MATCHED`] may lack, or have the wrong value for, names that match these
    /// patterns.
    pub fn mark_uncertain<'p>(&mut self, names: impl Iterator<Item = &'p KeyPattern>) {
        self.uncertain
            .get_or_insert_default()
            .extend(names.cloned());
    }

    /// The node's features, including the final [`MATCHED`].
    pub fn into_features(self) -> Features {
        let mut features = self.features.clone();
        if let Some(output) = &self.output
            && !matches!(features.state_of(MATCHED), SetState::Unknown(_))
        {
            features.insert(MATCHED, self.as_set(output));
        }
        features
    }
}

/// Why an `@` value cannot be resolved. Each message is one line that is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResolveError {
    #[error("\"{0}\" is not of the form @domain.feature.element")]
    Malformed(String),
    #[error("\"{0}\" names an attribute that the node does not have")]
    Missing(String),
    /// The set is unknown, so this is no evidence that the attribute is gone.
    #[error("\"{0}\" names a set that could not be read")]
    Unknown(String),
}

/// Resolves `@domain.feature.element` to that attribute's value. Any other value is returned as it
/// is.
pub fn resolve<'a>(value: &'a str, features: &'a Features) -> Result<&'a str, ResolveError> {
    if !value.starts_with('@') {
        return Ok(value);
    }
    let shown = || text::escape(&text::shorten(value, 200));
    let (set, element) = split_reference(value).ok_or_else(|| ResolveError::Malformed(shown()))?;
    match features.state_of(set) {
        SetState::Found(set) => set.attribute(element),
        SetState::Absent => None,
        SetState::Unknown(_) => return Err(ResolveError::Unknown(shown())),
    }
    .ok_or_else(|| ResolveError::Missing(shown()))
}

/// Whether `value` has the form `@domain.feature.element`.
pub fn is_reference(value: &str) -> bool {
    split_reference(value).is_some()
}

/// Splits an `@` value into set and element, at the second dot: the element's name may have more
/// dots.
pub fn split_reference(value: &str) -> Option<(&str, &str)> {
    let reference = value.strip_prefix('@')?;
    let (dot, _) = reference.match_indices('.').nth(1)?;
    Some((&reference[..dot], &reference[dot + 1..]))
}
