//! What rules can read: a node's features, and what earlier rules gave.

use std::{
    cell::OnceCell,
    hash::{Hash, Hasher},
    sync::{Arc, Weak},
};

use crate::{
    features::{Attributes, FeatureSet, Features, SetState, key_pattern::KeyPattern},
    text,
};

/// The set that holds the labels and vars of the rules that have run.
pub const MATCHED: &str = "rule.matched";

/// A set that only one node has is held by its report, and by the features that rules are run on.
const HOLDERS_OF_A_LONE_SET: usize = 2;

/// A set by its address, which is not used again while this lives. No set changes in place once
/// there is a `Weak` to it.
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

/// What a rule makes of this set is of no use to another node.
pub struct NotShared;

/// A node's features with [`MATCHED`] laid over them, so that no other set is copied.
pub struct Scope<'a> {
    features: &'a Features,
    /// What rules have given; `None` until one has run without error.
    given: Option<Attributes>,
    /// That as a set, which few rules read.
    matched: OnceCell<FeatureSet>,
    /// What rules that are skipped or broken might have given; `None` if there is no such rule.
    doubted: Option<Vec<KeyPattern>>,
}

impl<'a> Scope<'a> {
    pub fn new(features: &'a Features) -> Self {
        Self {
            features,
            given: None,
            matched: OnceCell::new(),
            doubted: None,
        }
    }

    /// The set, `None` if the node lacks it, or else why nobody can tell. `reads` says whether the
    /// caller looks at elements with names of a given shape.
    pub fn read(
        &self,
        name: &str,
        reads: impl Fn(&KeyPattern) -> bool,
    ) -> Result<Option<&FeatureSet>, String> {
        // Until a rule has run, even whether the set exists is in doubt.
        let is_in_doubt = |names: &Vec<_>| self.given.is_none() || names.iter().any(&reads);
        match (self.features.reading(name), &self.given) {
            (SetState::Unknown(reason), _) => Err(format!("{name} could not be read: {reason}")),
            _ if name == MATCHED && self.doubted.as_ref().is_some_and(is_in_doubt) => Err(format!(
                "it reads from {MATCHED} what a skipped or broken rule might have given"
            )),
            (_, Some(given)) if name == MATCHED => {
                Ok(Some(self.matched.get_or_init(|| self.as_set(given))))
            }
            (SetState::Found(set), _) => Ok(Some(set)),
            (SetState::Absent, _) => Ok(None),
        }
    }

    /// What [`Self::read`] gives, in a form that is equal on nodes that share the set.
    pub fn identify(&self, name: &str) -> Result<Option<SetId>, NotShared> {
        match self.features.reading(name) {
            _ if name == MATCHED => Err(NotShared),
            SetState::Absent => Ok(None),
            SetState::Found(set) if Arc::strong_count(set) > HOLDERS_OF_A_LONE_SET => {
                Ok(Some(SetId(Arc::downgrade(set))))
            }
            SetState::Found(_) | SetState::Unknown(_) => Err(NotShared),
        }
    }

    /// Why nobody can tell what `value` stands for, if it is an `@` value of that kind.
    pub fn blocks(&self, value: &str) -> Option<String> {
        let (set, element) = split_reference(value)?;
        self.read(set, |names| names.matches(element)).err()
    }

    /// Adds a rule's output to [`MATCHED`], which from then on exists.
    pub fn give(&mut self, output: impl IntoIterator<Item = (String, String)>) {
        let given = self.given.get_or_insert_default();
        for (name, value) in output {
            given.insert(name, value);
            self.matched.take();
        }
    }

    /// [`MATCHED`] starts as a NodeFeature gave it, if any did.
    fn as_set(&self, given: &Attributes) -> FeatureSet {
        let mut set = self.features.get(MATCHED).cloned().unwrap_or_default();
        set.attributes = Some(set.attributes.unwrap_or_default().and(&given.into()));
        set
    }

    /// Notes that [`MATCHED`] may lack, or have the wrong value for, names of these shapes.
    pub fn doubt<'p>(&mut self, names: impl Iterator<Item = &'p KeyPattern>) {
        self.doubted.get_or_insert_default().extend(names.cloned());
    }

    pub fn into_features(self) -> Features {
        let mut features = self.features.clone();
        if let Some(given) = &self.given
            && !matches!(features.reading(MATCHED), SetState::Unknown(_))
        {
            features.insert(MATCHED, self.as_set(given));
        }
        features
    }
}

/// Why an `@` value stands for nothing. Each reads as one line that is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ResolveError {
    #[error("\"{0}\" is not of the form @domain.feature.element")]
    Malformed(String),
    #[error("\"{0}\" names an attribute that the node does not have")]
    Missing(String),
    /// No evidence that the attribute is gone.
    #[error("\"{0}\" names a set that could not be read")]
    Unknown(String),
}

/// The attribute that `@domain.feature.element` stands for. Any other value stands for itself.
pub fn resolve<'a>(value: &'a str, features: &'a Features) -> Result<&'a str, ResolveError> {
    if !value.starts_with('@') {
        return Ok(value);
    }
    let shown = || text::escape(&text::shorten(value, 200));
    let (set, element) = split_reference(value).ok_or_else(|| ResolveError::Malformed(shown()))?;
    match features.reading(set) {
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

/// The set and the element of an `@` value. It splits at the second dot: the element may have more.
pub fn split_reference(value: &str) -> Option<(&str, &str)> {
    let reference = value.strip_prefix('@')?;
    let (dot, _) = reference.match_indices('.').nth(1)?;
    Some((&reference[..dot], &reference[dot + 1..]))
}
