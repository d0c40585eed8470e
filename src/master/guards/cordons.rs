//! The GPUs that admins have taken out of scheduling.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::Status;

use crate::master::state::{STATE_OBJECT, StateConfigMap, StoredRecords};

const STATE_KEY: &str = "cordons";
const FORMAT: u32 = 1;
/// About 2,500 cordons. The ConfigMap holds 1 MiB in all.
const MAX_RECORD_BYTES: usize = 384 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cordon {
    pub since: Timestamp,
    pub by: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    /// By node, then by UUID.
    nodes: BTreeMap<String, BTreeMap<String, Cordon>>,
}

pub struct Cordons {
    state: Arc<StateConfigMap>,
    /// The error is why the stored record cannot be read.
    record: RwLock<Result<Record, String>>,
    /// Held for the whole of each change.
    editing: tokio::sync::Mutex<()>,
}

impl Cordons {
    /// Takes up what the last leader left.
    pub fn new(state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        let record = stored.parse(STATE_KEY).map(Option::unwrap_or_default);
        if record.is_err() {
            state.leave_to_admin(STATE_KEY);
        }
        Self {
            state,
            record: RwLock::new(record),
            editing: tokio::sync::Mutex::default(),
        }
    }

    fn read<T: Default>(&self, read: impl FnOnce(&Record) -> T) -> T {
        self.record.read().as_ref().map(read).unwrap_or_default()
    }

    /// By UUID.
    pub fn on(&self, node: &str) -> BTreeMap<String, Cordon> {
        self.read(|record| record.nodes.get(node).cloned().unwrap_or_default())
    }

    pub fn nodes(&self) -> Vec<String> {
        self.read(|record| record.nodes.keys().cloned().collect())
    }

    pub fn count(&self) -> usize {
        self.read(|record| record.nodes.values().map(BTreeMap::len).sum())
    }

    /// Set if it is not known which GPUs are cordoned.
    pub fn trouble(&self) -> Option<String> {
        let cause = self.record.read().as_ref().err().cloned()?;
        Some(format!(
            "{cause}, so workers keep the cordons that they have; mend or remove that key, and restart the leader"
        ))
    }

    /// Sets or lifts a cordon, and stores that. On an error nothing has changed.
    pub async fn set(&self, node: &str, uuid: &str, cordon: Option<Cordon>) -> Result<(), Status> {
        let _alone = self.editing.lock().await;
        if let Some(trouble) = self.trouble() {
            return Err(Status::failed_precondition(trouble));
        }
        let (mut record, is_added) = (self.read(Record::clone), cordon.is_some());
        record.version = FORMAT;
        let gpus = record.nodes.entry(node.into()).or_default();
        let earlier = gpus.remove(uuid);
        if let Some(mut cordon) = cordon {
            if let Some(earlier) = earlier {
                cordon.since = earlier.since;
                if cordon.reason.is_empty() {
                    cordon.reason = earlier.reason;
                }
            }
            gpus.insert(uuid.into(), cordon);
        }
        record.nodes.retain(|_, gpus| !gpus.is_empty());

        let value = json!(record);
        if is_added && value.to_string().len() > MAX_RECORD_BYTES {
            return Err(Status::resource_exhausted(format!(
                "the cordons would take over {} KiB; lift some, or cordon whole nodes with kubectl",
                MAX_RECORD_BYTES >> 10
            )));
        }
        let value = (!record.nodes.is_empty()).then_some(value);
        self.state.write(STATE_KEY, value).await.map_err(|error| {
            Status::unavailable(format!(
                "cannot write ConfigMap {STATE_OBJECT}, so the GPU is as it was; try again: {error}"
            ))
        })?;
        *self.record.write() = Ok(record);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::master::leader::HeldLease;

    #[tokio::test]
    async fn the_first_format_opens_and_damage_is_not_taken_for_no_cordons() {
        let load = |record: &str| {
            let stored = StoredRecords::of(&[(STATE_KEY, record)]);
            Cordons::new(
                Arc::new(StateConfigMap::new(&stored, HeldLease::unending())),
                &stored,
            )
        };
        let cordons = load(
            r#"{"version":1,"nodes":{"n":{"GPU-1":{"since":"2026-01-02T03:04:05Z","by":"me"}}}}"#,
        );
        assert_eq!(cordons.on("n")["GPU-1"].by, "me");
        assert_eq!((cordons.count(), cordons.trouble()), (1, None));
        assert!(load("{").trouble().unwrap().contains("key cordons"));
    }
}
