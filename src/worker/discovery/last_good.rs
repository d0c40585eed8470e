//! Fills in a set's last good value where reading it has failed. Pure.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    findings::Findings,
    read_result::{OptionalFileErrors, ReadResult},
    source::ReadAttempt,
};
use crate::features::{FeatureSet, Features, NameSet, Packed, SetState};

/// The last good values of one source's sets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastGoodSets(BTreeMap<String, SavedValue>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedValue {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
    #[serde(default, skip_serializing_if = "OptionalFileErrors::is_empty")]
    gaps: OptionalFileErrors,
    #[serde(serialize_with = "write_set", deserialize_with = "read_set")]
    set: Arc<FeatureSet>,
}

impl LastGoodSets {
    pub fn features(&self) -> Features {
        let found = |value: &SavedValue| SetState::Found(Arc::clone(&value.set));
        let sets = self.0.iter();
        sets.map(|(name, value)| (name.clone(), found(value)))
            .collect()
    }

    /// Remembers the sets that were read, and gives the last good value for those that were not.
    /// `file` is where this is saved, for messages.
    pub fn update(&mut self, attempts: Vec<ReadAttempt>, file: &Path) -> Findings {
        let mut findings = Findings::default();
        for attempt in attempts {
            let name = attempt.set;
            let state = self.accept(attempt, file).unwrap_or_else(|reason| {
                if let Some(value) = self.0.get(name) {
                    let warning = format!("{name} keeps its last good value: {reason}");
                    findings.warnings.push(warning);
                    SetState::Found(Arc::clone(&value.set))
                } else {
                    findings
                        .warnings
                        .push(format!("{name} is unknown: {reason}"));
                    SetState::Unknown(reason)
                }
            });
            if state != SetState::Absent {
                findings.features.insert(name, state);
            }
        }
        findings
    }

    /// Returns the state that `attempt` found, or why that cannot be trusted.
    fn accept(&mut self, attempt: ReadAttempt, file: &Path) -> Result<SetState, String> {
        let ReadAttempt {
            set: name,
            result,
            scope,
        } = attempt;
        if scope.is_some() && self.0.get(name).is_some_and(|last| last.scope != scope) {
            self.0.remove(name);
        }
        let last = self.0.get(name);
        match result {
            ReadResult::Found(set, gaps) => {
                let set = match last {
                    Some(last) if last.set == set => Arc::clone(&last.set),
                    Some(last) => match gaps.new_since(&last.gaps) {
                        Some(gap) => return Err(format!("{gap}. {}", how_to_forget(file))),
                        None => set,
                    },
                    None => set,
                };
                let scope = scope.or_else(|| last?.scope.clone());
                let state = SetState::Found(Arc::clone(&set));
                self.0
                    .insert(name.to_owned(), SavedValue { scope, gaps, set });
                Ok(state)
            }
            ReadResult::Absent => {
                self.0.remove(name);
                Ok(SetState::Absent)
            }
            ReadResult::Missing { reason, otherwise } => match last {
                Some(last) if otherwise.as_ref() != Some(&last.set) => Err(lost(&reason, file)),
                _ => Ok(otherwise.map_or(SetState::Absent, SetState::Found)),
            },
            ReadResult::Failed(reason) => Err(reason),
        }
    }
}

/// Adds advice to `reason`, which says that something is missing that machines do not normally
/// lose.
pub fn lost(reason: &str, file: &Path) -> String {
    format!("{reason}, as if a mount were lost. {}", how_to_forget(file))
}

fn how_to_forget(file: &Path) -> String {
    let file = file.display();
    format!("If that is permanent, delete {file} and restart the worker")
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "FeatureSet")]
struct SavedSet {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    flags: Option<Arc<NameSet>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attributes: Option<Packed>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    instances: Option<Vec<Packed>>,
}

fn write_set<S: Serializer>(set: &Arc<FeatureSet>, serializer: S) -> Result<S::Ok, S::Error> {
    SavedSet::serialize(set, serializer)
}

fn read_set<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<FeatureSet>, D::Error> {
    SavedSet::deserialize(deserializer).map(Arc::new)
}
