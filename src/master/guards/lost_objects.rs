//! Stores which NodeFeatureRules and NodeFeatures there are, so that the next leader can tell if any
//! went with their CRD, and what each rule could give, so that it can hold that if the rule breaks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    api::cluster::CallError,
    master::{
        cache::{
            Cache, FeatureRow, RuleRow,
            retained::{Entry, Retained, RetainedRow},
        },
        key::ObjectKey,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Priority, Retries},
    rules::OutputHistory,
};

/// Each is a key of the ConfigMap, and the field of its record that lists the objects.
const RULES_KEY: &str = "rules";
const FEATURES_KEY: &str = "features";
/// Version 1 had only rules, and no `outputs`.
const FORMAT: u32 = 2;
/// Of each kind. Past this many, one entry stands for all, and only an approval ends their loss.
const MAX_OBJECTS: usize = 1000;
/// For the outputs of all rules. Objects that do not fit are stored without theirs.
const MAX_OUTPUT_BYTES: usize = 128 << 10;
/// The least time between two writes, however many objects come and go.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

type Objects = BTreeMap<ObjectKey, (Entry, OutputHistory)>;

#[derive(Serialize, Deserialize)]
struct StoredObject {
    #[serde(flatten)]
    entry: Entry,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    outputs: OutputHistory,
}

pub struct LostObjects {
    cache: Arc<Cache>,
    state: Arc<StateConfigMap>,
    /// Held during a write, so that an older list never replaces a newer one.
    storing: tokio::sync::Mutex<()>,
    trouble: Mutex<Option<String>>,
}

impl LostObjects {
    /// Takes up what the last leader knew.
    pub fn new(cache: Arc<Cache>, state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        cache.rules_changed(cache.rules.resume(decode(stored, RULES_KEY)));
        let features = cache.features.resume(decode(stored, FEATURES_KEY));
        cache.features_changed(features, Priority::Low);
        Self {
            cache,
            state,
            storing: tokio::sync::Mutex::default(),
            trouble: Mutex::default(),
        }
    }

    /// The CRDs whose names `admin approve` takes now.
    pub fn approvable(&self) -> Vec<&'static str> {
        fn crd<V: RetainedRow>(kind: &Retained<V>) -> Option<&'static str> {
            (!kind.awaiting_approval().is_empty()).then_some(V::CRD)
        }
        let crds = [crd(&self.cache.rules), crd(&self.cache.features)];
        crds.into_iter().flatten().collect()
    }

    /// Counts the missing objects of `crd` as deleted. If that cannot be stored, it still holds under
    /// this leader.
    pub async fn give_up(&self, crd: &str) -> Result<(), CallError> {
        let Cache {
            rules, features, ..
        } = &*self.cache;
        if crd == RuleRow::CRD {
            (self.cache).rules_changed(rules.give_up(&rules.awaiting_approval()));
        } else if crd == FeatureRow::CRD {
            let applied = features.give_up(&features.awaiting_approval());
            self.cache.features_changed(applied, Priority::Low);
        }
        self.store().await
    }

    pub fn troubles(&self) -> impl Iterator<Item = String> {
        let own = self.trouble.lock().clone();
        let all = [
            self.cache.rules.trouble(),
            self.cache.features.trouble(),
            own,
        ];
        all.into_iter().flatten()
    }

    pub async fn store(&self) -> Result<(), CallError> {
        let _storing = self.storing.lock().await;
        let rules = encode(self.cache.rules.entries(), RULES_KEY);
        self.state.update(RULES_KEY, rules).await?;
        let features = encode(self.cache.features.entries(), FEATURES_KEY);
        self.state.update(FEATURES_KEY, features).await
    }

    /// Calls [`Self::store`] on every change, for ever.
    pub async fn keep(&self) {
        let mut rules = self.cache.rules.changes.subscribe();
        let mut features = self.cache.features.changes.subscribe();
        let mut retries = Retries::new(Backoff::RECONNECT);
        loop {
            let trouble = self.store().await.err().map(|error| {
                format!("cannot store the list of rules in ConfigMap {STATE_OBJECT}: {error}")
            });
            let before = std::mem::replace(&mut *self.trouble.lock(), trouble.clone());
            if let Some(trouble) = trouble {
                if before.as_ref() != Some(&trouble) {
                    warn!("{trouble}");
                }
                retries.wait().await;
                continue;
            }
            retries.reset();
            tokio::select! {
                _ = rules.changed() => {}
                _ = features.changed() => sleep(MIN_INTERVAL).await,
            }
        }
    }
}

fn encode(mut objects: Objects, key: &str) -> Option<Value> {
    if objects.len() > MAX_OBJECTS {
        let entries = || objects.values().map(|(entry, _)| entry);
        let all = Entry {
            uid: String::new(),
            crd: entries().find_map(|entry| entry.crd.clone()),
            lost: entries().any(|entry| entry.lost),
        };
        let name = format!("[more than {MAX_OBJECTS} objects]");
        objects = [(name.as_str().into(), (all, OutputHistory::new()))].into();
    }
    let mut room = MAX_OUTPUT_BYTES;
    let store = |(name, (entry, mut outputs)): (ObjectKey, (Entry, OutputHistory))| {
        match room.checked_sub(json!(outputs).to_string().len()) {
            Some(left) => room = left,
            None => outputs.clear(),
        }
        (name.to_string(), StoredObject { entry, outputs })
    };
    let objects: BTreeMap<_, _> = objects.into_iter().map(store).collect();
    (!objects.is_empty()).then(|| json!({"version": FORMAT, key: objects}))
}

/// If the record cannot be read, any object may be lost.
fn decode(stored: &StoredRecords, key: &str) -> Objects {
    #[derive(Deserialize)]
    struct Record {
        #[serde(alias = "features")]
        rules: BTreeMap<String, StoredObject>,
    }
    let take_up =
        |(name, it): (String, StoredObject)| (name.as_str().into(), (it.entry, it.outputs));
    match stored.parse::<Record>(key) {
        Ok(record) => record
            .into_iter()
            .flat_map(|it| it.rules)
            .map(take_up)
            .collect(),
        Err(cause) => {
            warn!("{cause}, so any of those objects may be lost");
            let name = format!("[those in key {key} of {STATE_OBJECT}, which could not be read]");
            let lost = Entry {
                lost: true,
                ..Entry::default()
            };
            [(name.as_str().into(), (lost, OutputHistory::new()))].into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(objects: Objects, key: &str) -> Objects {
        let record = encode(objects, key).unwrap().to_string();
        decode(&StoredRecords::of(&[(key, &record)]), key)
    }

    #[tokio::test]
    async fn both_versions_open_and_damage_counts_as_a_loss() {
        let open = |record| decode(&StoredRecords::of(&[(RULES_KEY, record)]), RULES_KEY);
        let first = open(r#"{"version":1,"rules":{"gpu":{"uid":"1","crd":null,"lost":true}}}"#);
        assert!(first[&"gpu".into()].0.lost);
        let second = open(
            r#"{"version":2,"rules":{"gpu":{"uid":"1","crd":"2","lost":false,"outputs":{"r":{"labels":["a-*"]}}}}}"#,
        );
        assert_eq!(second[&"gpu".into()].1["r"].labels.len(), 1);
        assert_eq!(round_trip(second.clone(), RULES_KEY), second);
        assert!(open("{").values().map(|(entry, _)| entry.lost).eq([true]));
    }

    #[tokio::test]
    async fn one_entry_stands_for_too_many_and_keeps_their_crd() {
        let entry = Entry {
            crd: Some("crd".into()),
            ..Entry::default()
        };
        let objects = |count| {
            let name = |number| format!("vendor/{number}").as_str().into();
            (0..count)
                .map(|it| (name(it), (entry.clone(), OutputHistory::new())))
                .collect()
        };
        assert_eq!(
            round_trip(objects(MAX_OBJECTS), FEATURES_KEY),
            objects(MAX_OBJECTS)
        );
        let summed_up = round_trip(objects(MAX_OBJECTS + 1), FEATURES_KEY);
        assert!(summed_up.values().map(|(entry, _)| entry).eq([&entry]));
    }
}
