//! The ConfigMap that holds what must outlive a leader. Each part of the master has a key of its own,
//! with a JSON record that states its version.
//!
//! While a master leads, its copy in memory is authoritative: it reverts any change that someone
//! else makes to the ConfigMap.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    sync::RwLock,
    time::{sleep, timeout},
};
use tracing::warn;

use super::leader::HeldLease;
use crate::{
    api::cluster::{self, CallError, FIELD_MANAGER},
    text,
};

pub const STATE_OBJECT: &str = "nodemark-state";
/// A watch does not notice when etcd is restored from a backup, so the ConfigMap is also read this
/// often.
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The least time between two repairs, in case something else keeps changing the ConfigMap.
const REPAIR_INTERVAL: Duration = Duration::from_millis(100);
/// The key that marks an instance as having its records under its own prefix.
const OWN_KEYS: &str = "own-keys";
/// The keys that all instances shared before each had a prefix. An instance without [`OWN_KEYS`]
/// copies them once.
const SHARED_KEYS: [&str; 4] = ["pause", "brake", "cordons", "rules"];

/// The text of each record, by key. `None` stands for a record that has been removed.
type Records = BTreeMap<String, Option<String>>;

/// The records of one installation, as they were read.
pub struct StoredRecords {
    api: Api<ConfigMap>,
    /// The prefix that keeps the keys of each `--instance` apart.
    prefix: String,
    records: Records,
    needs_migration: bool,
}

impl StoredRecords {
    /// Reads the records of `instance`. A missing ConfigMap has none.
    pub async fn read(api: Api<ConfigMap>, instance: Option<&str>) -> Result<Self, CallError> {
        let data = fetch(&api).await?;
        let prefix = instance.map(|name| format!("{name}.")).unwrap_or_default();
        let own = data.iter().filter_map(|(key, record)| {
            let key = key.strip_prefix(&prefix).filter(|key| !key.contains('.'))?;
            Some((key.to_owned(), Some(record.clone())))
        });
        let mut records: Records = own.collect();
        let needs_migration = instance.is_some() && !records.contains_key(OWN_KEYS);
        if needs_migration {
            let shared = SHARED_KEYS.map(|key| (key.to_owned(), data.get(key).cloned()));
            records.extend(shared);
            records.insert(OWN_KEYS.into(), Some("true".into()));
        }
        Ok(Self {
            api,
            prefix,
            records,
            needs_migration,
        })
    }

    /// Returns whether the records were copied from the shared keys, and have yet to be written
    /// under this instance's prefix.
    pub fn needs_migration(&self) -> bool {
        self.needs_migration
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.records.get(key)?.as_deref()
    }

    /// Parses the record under `key`, if there is one. The error says why it cannot be read.
    pub fn parse<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let parsed = self.get(key).map(serde_json::from_str).transpose();
        parsed.map_err(|error| {
            let (prefix, cause) = (&self.prefix, text::showable(&error.to_string(), 200));
            format!("key {prefix}{key} of ConfigMap {STATE_OBJECT} cannot be read ({cause})")
        })
    }

    /// Builds records for a test that never writes them.
    #[cfg(test)]
    pub fn of(records: &[(&str, &str)]) -> Self {
        let record = |&(key, record): &(&str, &str)| (key.into(), Some(record.into()));
        Self {
            api: Api::all(cluster::unreachable()),
            prefix: String::new(),
            records: records.iter().map(record).collect(),
            needs_migration: false,
        }
    }
}

/// Writes to the ConfigMap during one term as leader, and keeps the authoritative copy of its
/// records.
pub struct StateConfigMap {
    api: Api<ConfigMap>,
    prefix: String,
    held_lease: HeldLease,
    /// Writes hold this for reading, since they touch different keys. A restore holds it for
    /// writing, since it may touch them all.
    writing: RwLock<()>,
    records: Mutex<Records>,
}

impl StateConfigMap {
    pub fn new(stored: &StoredRecords, held_lease: HeldLease) -> Self {
        Self {
            api: stored.api.clone(),
            prefix: stored.prefix.clone(),
            held_lease,
            writing: RwLock::default(),
            records: Mutex::new(stored.records.clone()),
        }
    }

    /// Stops restoring a record that cannot be read, so that an admin can fix it by hand.
    pub fn stop_restoring(&self, key: &str) {
        self.records.lock().remove(key);
    }

    /// Sets or removes one record. If this succeeds, the next leader will read it.
    pub async fn write(&self, key: &str, record: Option<Value>) -> Result<(), CallError> {
        self.write_all([(key, record)]).await
    }

    /// As [`Self::write`], for several records at once.
    pub async fn write_all<const N: usize>(
        &self,
        records: [(&str, Option<Value>); N],
    ) -> Result<(), CallError> {
        let _writing = self.writing.read().await;
        let text =
            |(key, record): (&str, Option<Value>)| (key.into(), record.map(|it| it.to_string()));
        let mut records: Records = records.into_iter().map(text).collect();
        self.patch(&records).await?;
        self.records.lock().append(&mut records);
        Ok(())
    }

    /// As [`Self::write`], but with no request if the record is stored already.
    pub async fn update(&self, key: &str, record: Option<Value>) -> Result<(), CallError> {
        let stored = self.records.lock().get(key).cloned().flatten();
        if stored == record.as_ref().map(Value::to_string) {
            return Ok(());
        }
        self.write(key, record).await
    }

    /// Rewrites each record that differs between the ConfigMap and this leader's copy.
    pub async fn restore(&self) -> Result<(), CallError> {
        let _exclusive = self.writing.write().await;
        let differing = self.differing(&fetch(&self.api).await?);
        if differing.is_empty() {
            return Ok(());
        }
        if !differing.contains_key(OWN_KEYS) {
            let keys = differing.keys().cloned().collect::<Vec<_>>().join(" ");
            warn!(
                keys,
                "ConfigMap {STATE_OBJECT} was changed or deleted; restoring it"
            );
        }
        self.patch(&differing).await
    }

    /// Calls [`Self::restore`] whenever the ConfigMap may have changed. It never returns.
    pub async fn keep_restoring(&self) {
        let config = watcher::Config::default().fields(&format!("metadata.name={STATE_OBJECT}"));
        let mut events = pin!(watcher(self.api.clone(), config).default_backoff());
        loop {
            let change = async {
                while let Some(Ok(watcher::Event::Apply(object))) = events.next().await
                    && self.differing(&object.data.unwrap_or_default()).is_empty()
                {}
            };
            let _ = timeout(CHECK_INTERVAL, change).await;
            if let Err(error) = self.restore().await {
                warn!(%error, "cannot read or restore ConfigMap {STATE_OBJECT}");
            }
            sleep(REPAIR_INTERVAL).await;
        }
    }

    /// Returns this leader's version of each record that is different in `data`.
    fn differing(&self, data: &BTreeMap<String, String>) -> Records {
        let mut records = self.records.lock().clone();
        records.retain(|key, record| data.get(&format!("{}{key}", self.prefix)) != record.as_ref());
        records
    }

    async fn patch(&self, records: &Records) -> Result<(), CallError> {
        let data = (records.iter()).map(|(key, record)| (format!("{}{key}", self.prefix), record));
        let patch = Patch::Merge(json!({"data": data.collect::<BTreeMap<_, _>>()}));
        let params = PatchParams::apply(FIELD_MANAGER);
        let merge = || cluster::call(self.api.patch(STATE_OBJECT, &params, &patch));
        let write = async {
            match merge().await {
                Err(error) if error.is_not_found() => {
                    // Create the ConfigMap with an apply, because RBAC can limit that by name but
                    // not a create. It is created empty because an apply is parsed as YAML, which
                    // refuses some characters that users may type.
                    let empty = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": STATE_OBJECT}});
                    cluster::call(self.api.patch(STATE_OBJECT, &params, &Patch::Apply(empty)))
                        .await?;
                    merge().await.map(drop)
                }
                merged => merged.map(drop),
            }
        };
        let written = self.held_lease.run(write).await;
        (written.filter(|_| self.held_lease.is_current()))
            .unwrap_or_else(|| Err(CallError::other("this master no longer leads")))
    }
}

async fn fetch(api: &Api<ConfigMap>) -> Result<BTreeMap<String, String>, CallError> {
    let found = cluster::call_promptly(api.get_opt(STATE_OBJECT)).await?;
    Ok(found.and_then(|object| object.data).unwrap_or_default())
}
