//! Compiles the rules of cached objects within the budget of their kind.
//!
//! Compiling can take seconds, so nothing here may run on the async threads.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use super::table::{Row, WatchUpdate};
use crate::{
    api::{
        nfd,
        sets::{self, Digest},
    },
    master::{events::EventSubject, key::ObjectKey},
    rules::{
        RuleSet,
        budget::{Limits, OverBudget, SharedBudget},
    },
};

/// An object's rules as JSON, which takes far less memory than decoded rules do. They are kept so
/// that a refused object can be compiled once there is room for it.
#[derive(Clone, Debug)]
pub struct WrittenRules {
    json: Arc<[u8]>,
    /// Identifies the rules by their content. The generation would not do: it stays the same when a
    /// corrected CRD stops pruning one of the object's fields.
    digest: Digest,
}

impl PartialEq for WrittenRules {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl WrittenRules {
    /// `rules` may also be a group's, whose fields are a subset of those of [`nfd::Rule`].
    pub fn new(rules: &[impl Serialize]) -> Self {
        let json = serde_json::to_vec(rules).unwrap_or_default();
        Self {
            digest: sets::digest(&json),
            json: json.into(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.json.len()
    }

    fn decode(&self) -> Vec<nfd::Rule> {
        serde_json::from_slice(&self.json).unwrap_or_default()
    }
}

/// A row whose rules draw on a budget.
pub trait BudgetedRow: Row + Sized {
    const LIMITS: Limits;

    fn subject(&self) -> &EventSubject;

    /// Its rules as they run, and as they were written. `None` if they could not be read.
    fn parts(&self) -> Option<(&RuleSet, &WrittenRules)>;

    fn with_rules(&self, rules: RuleSet) -> Self;

    /// Whether the two are the same object with the same rules.
    fn has_same_spec(&self, other: &Self) -> bool {
        let written = |row| Self::parts(row).map(|(_, written)| written);
        self.subject().key == other.subject().key
            && self.subject().uid() == other.subject().uid()
            && written(self) == written(other)
    }
}

/// The rows that must replace those of the same keys.
pub type Replacements<V> = Vec<(ObjectKey, V)>;

/// The rows that have rules, in the order in which they draw on the budget.
pub fn oldest_first<'a, V: BudgetedRow>(
    rows: impl IntoIterator<Item = &'a V>,
) -> Vec<(&'a V, &'a RuleSet)> {
    let with_rules = |row: &'a V| Some((row, row.parts()?.0));
    let mut rows: Vec<_> = rows.into_iter().filter_map(with_rules).collect();
    rows.sort_by_key(|(row, rules)| (rules.age_order(), &row.subject().key));
    rows
}

/// Gives each of `rows` its turn at the budget, and yields those that were compiled or refused. The
/// work is done as the iterator advances.
///
/// Call this when an object has come, gone or been edited. An object that took too many steps or
/// gave too much then gets another try.
pub fn fit<'a, V: BudgetedRow + 'a>(
    rows: impl IntoIterator<Item = &'a V>,
) -> impl Iterator<Item = (ObjectKey, V)> {
    let mut budget = SharedBudget::new(V::LIMITS);
    oldest_first(rows).into_iter().filter_map(move |(row, _)| {
        let ((rules, written), key) = (row.parts()?, &row.subject().key);
        let fitted = rules.fit(&mut budget, &key.namespace, || written.decode())?;
        Some((key.clone(), row.with_rules(fitted)))
    })
}

/// Compiles or refuses the rows in `update`. Returns the replacements for those of the `cached`
/// rows that must make room, or now have room.
pub fn fit_update<V: BudgetedRow>(
    cached: &[Arc<V>],
    update: &mut WatchUpdate<V>,
) -> Replacements<V> {
    let mut incoming: BTreeMap<_, _> = match update {
        WatchUpdate::Put(key, row) => [(&*key, row)].into(),
        WatchUpdate::Replace(rows) => rows.iter_mut().map(|(key, row)| (&*key, row)).collect(),
        WatchUpdate::Delete(_) | WatchUpdate::Unlisted(_) => BTreeMap::new(),
    };
    let (mut others, mut unchanged) = (Vec::new(), 0);
    for before in cached {
        match incoming.get_mut(&before.subject().key) {
            None => others.push(&**before),
            Some(row) if row.has_same_spec(before) => {
                unchanged += 1;
                if let Some((rules, _)) = before.parts() {
                    **row = row.with_rules(rules.clone());
                }
            }
            Some(_) => {}
        }
    }
    if unchanged == incoming.len() {
        return Vec::new();
    }
    let all = others.into_iter().chain(incoming.values().map(|it| &**it));
    let (fitted, mut replacements) = (fit(all).collect::<Vec<_>>(), Vec::new());
    for (key, row) in fitted {
        match incoming.get_mut(&key) {
            Some(slot) => **slot = row,
            None => replacements.push((key, row)),
        }
    }
    replacements
}

/// Refuses the objects that were found `over_budget` when `evaluated` ran on nodes. A finding is
/// ignored if the `cached` rows that it depends on have changed since.
pub fn refuse<V: BudgetedRow>(
    cached: &[Arc<V>],
    evaluated: &[Arc<V>],
    over_budget: &BTreeMap<ObjectKey, OverBudget>,
) -> Replacements<V> {
    let evaluated: BTreeMap<_, _> = evaluated.iter().map(|it| (&it.subject().key, it)).collect();
    let is_same = |row: &Arc<V>| {
        (evaluated.get(&row.subject().key)).is_some_and(|before| before.has_same_spec(row))
    };
    let are_all_same = cached.len() == evaluated.len() && cached.iter().all(is_same);
    let refuse = |row: &Arc<V>| {
        let (key, (rules, _)) = (&row.subject().key, row.parts()?);
        let why = *over_budget.get(key)?;
        let is_current = match why {
            OverBudget::Alone { .. } => is_same(row),
            OverBudget::InSum(_) => are_all_same,
        };
        (is_current && rules.refusal().is_none())
            .then(|| (key.clone(), row.with_rules(rules.refused(why))))
    };
    cached.iter().filter_map(refuse).collect()
}
