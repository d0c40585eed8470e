//! Stores which NodeFeatureRules and NodeFeatures exist, so that the next leader can tell if any
//! went with their CRD. It also stores which keys each rule can give, so that the next leader can
//! hold those keys if the rule is broken.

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
            retained::{ObjectRecord, RetainedRow, RetainedTable},
        },
        key::ObjectKey,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Priority, Retries},
    rules::OutputHistory,
};

/// This and [`FEATURES_KEY`] each name a key of the ConfigMap, and also the field of that key's
/// record which lists the objects.
const RULES_KEY: &str = "rules";
const FEATURES_KEY: &str = "features";
/// Version 1 had only rules, and no `outputs`.
const FORMAT_VERSION: u32 = 2;
/// How many objects of each kind are stored. Past this many, a single placeholder entry is stored
/// instead. If that entry is then lost with its CRD, only `admin approve` clears it.
const MAX_OBJECTS: usize = 1000;
/// Limits the stored outputs of all rules together. A rule that does not fit is stored without its
/// outputs.
const MAX_OUTPUT_BYTES: usize = 128 << 10;
/// The least time between two writes, however many objects come and go.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

type ObjectRecords = BTreeMap<ObjectKey, (ObjectRecord, OutputHistory)>;

#[derive(Serialize, Deserialize)]
struct StoredObject {
    #[serde(flatten)]
    entry: ObjectRecord,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    outputs: OutputHistory,
}

/// Keeps the stored lists of objects up to date, and lets admins approve the loss of objects.
pub struct LostObjects {
    cache: Arc<Cache>,
    state: Arc<StateConfigMap>,
    /// Locked during a write, so that an older list never replaces a newer one.
    storing: tokio::sync::Mutex<()>,
    /// Why the last write failed, if it did.
    store_error: Mutex<Option<String>>,
}

impl LostObjects {
    /// Restores the lists that the last leader stored.
    pub fn new(cache: Arc<Cache>, state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        cache.rules_changed(cache.rules.restore(decode(stored, RULES_KEY)));
        let features = cache.features.restore(decode(stored, FEATURES_KEY));
        cache.features_changed(features, Priority::Low);
        Self {
            cache,
            state,
            storing: tokio::sync::Mutex::default(),
            store_error: Mutex::default(),
        }
    }

    /// The CRDs that have missing objects, and whose names `admin approve` therefore accepts.
    pub fn approvable(&self) -> Vec<&'static str> {
        fn crd<V: RetainedRow>(kind: &RetainedTable<V>) -> Option<&'static str> {
            (!kind.awaiting_approval().is_empty()).then_some(V::CRD)
        }
        let crds = [crd(&self.cache.rules), crd(&self.cache.features)];
        crds.into_iter().flatten().collect()
    }

    /// Marks the missing objects of `crd` as deleted. If that cannot be stored, it is still in
    /// force under this leader.
    pub async fn mark_deleted(&self, crd: &str) -> Result<(), CallError> {
        let Cache {
            rules, features, ..
        } = &*self.cache;
        if crd == RuleRow::CRD {
            (self.cache).rules_changed(rules.mark_deleted(&rules.awaiting_approval()));
        } else if crd == FeatureRow::CRD {
            let applied = features.mark_deleted(&features.awaiting_approval());
            self.cache.features_changed(applied, Priority::Low);
        }
        self.store().await
    }

    /// Warnings for `admin status`: a CRD cannot be read, or the lists cannot be stored.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let own = self.store_error.lock().clone();
        let all = [
            self.cache.rules.warning(),
            self.cache.features.warning(),
            own,
        ];
        all.into_iter().flatten()
    }

    /// Stores both lists, if they have changed.
    pub async fn store(&self) -> Result<(), CallError> {
        let _storing = self.storing.lock().await;
        let rules = encode(self.cache.rules.records(), RULES_KEY);
        self.state.update(RULES_KEY, rules).await?;
        let features = encode(self.cache.features.records(), FEATURES_KEY);
        self.state.update(FEATURES_KEY, features).await
    }

    /// Calls [`Self::store`] on every change. Never returns.
    pub async fn keep_storing(&self) {
        let mut rules = self.cache.rules.changes.subscribe();
        let mut features = self.cache.features.changes.subscribe();
        let mut retries = Retries::new(Backoff::RECONNECT);
        loop {
            let store_error = self.store().await.err().map(|error| {
                format!("cannot store the list of rules in ConfigMap {STATE_OBJECT}: {error}")
            });
            let before = std::mem::replace(&mut *self.store_error.lock(), store_error.clone());
            if let Some(store_error) = store_error {
                if before.as_ref() != Some(&store_error) {
                    warn!("{store_error}");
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

fn encode(mut objects: ObjectRecords, key: &str) -> Option<Value> {
    if objects.len() > MAX_OBJECTS {
        let entries = || objects.values().map(|(entry, _)| entry);
        let all = ObjectRecord {
            uid: String::new(),
            crd: entries().find_map(|entry| entry.crd.clone()),
            lost: entries().any(|entry| entry.lost),
        };
        let name = format!("[more than {MAX_OBJECTS} objects]");
        objects = [(name.as_str().into(), (all, OutputHistory::new()))].into();
    }
    let mut room = MAX_OUTPUT_BYTES;
    let store = |(name, (entry, mut outputs)): (ObjectKey, (ObjectRecord, OutputHistory))| {
        match room.checked_sub(json!(outputs).to_string().len()) {
            Some(left) => room = left,
            None => outputs.clear(),
        }
        (name.to_string(), StoredObject { entry, outputs })
    };
    let objects: BTreeMap<_, _> = objects.into_iter().map(store).collect();
    (!objects.is_empty()).then(|| json!({"version": FORMAT_VERSION, key: objects}))
}

/// Reads one stored list. If it cannot be read, any object may be lost, so it gives one lost entry.
fn decode(stored: &StoredRecords, key: &str) -> ObjectRecords {
    #[derive(Deserialize)]
    struct StoredList {
        #[serde(alias = "features")]
        rules: BTreeMap<String, StoredObject>,
    }
    let restore =
        |(name, it): (String, StoredObject)| (name.as_str().into(), (it.entry, it.outputs));
    match stored.parse::<StoredList>(key) {
        Ok(record) => record
            .into_iter()
            .flat_map(|it| it.rules)
            .map(restore)
            .collect(),
        Err(cause) => {
            warn!("{cause}, so any of those objects may be lost");
            let name = format!("[those in key {key} of {STATE_OBJECT}, which could not be read]");
            let lost = ObjectRecord {
                lost: true,
                ..ObjectRecord::default()
            };
            [(name.as_str().into(), (lost, OutputHistory::new()))].into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(objects: ObjectRecords, key: &str) -> ObjectRecords {
        let record = encode(objects, key).unwrap().to_string();
        decode(&StoredRecords::of(&[(key, &record)]), key)
    }

    #[tokio::test]
    async fn both_versions_are_read_and_a_damaged_record_counts_as_a_loss() {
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
        let entry = ObjectRecord {
            crd: Some("crd".into()),
            ..ObjectRecord::default()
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
        let summarized = round_trip(objects(MAX_OBJECTS + 1), FEATURES_KEY);
        assert!(summarized.values().map(|(entry, _)| entry).eq([&entry]));
    }
}
