//! The GPUs that admins have taken out of scheduling.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::Status;

use crate::master::state::{STATE_OBJECT, StateConfigMap, StoredRecords};

const STATE_KEY: &str = "cordons";
const FORMAT_VERSION: u32 = 1;
/// Room for about 2,500 cordons. The whole ConfigMap holds 1 MiB.
const MAX_RECORD_BYTES: usize = 384 << 10;

/// Who cordoned a GPU, when and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cordon {
    pub since: Timestamp,
    pub by: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct CordonsRecord {
    version: u32,
    /// By node, then by UUID.
    nodes: BTreeMap<String, BTreeMap<String, Cordon>>,
}

/// The cluster's cordons, which are stored in the state ConfigMap.
pub struct Cordons {
    state: Arc<StateConfigMap>,
    /// The error is why the stored record cannot be read.
    record: RwLock<Result<CordonsRecord, String>>,
    /// Locked for the whole of each change, so that changes happen one at a time.
    changing: tokio::sync::Mutex<()>,
}

impl Cordons {
    /// Restores the cordons that the last leader stored.
    pub fn new(state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        let record = stored.parse(STATE_KEY).map(Option::unwrap_or_default);
        if record.is_err() {
            state.stop_restoring(STATE_KEY);
        }
        Self {
            state,
            record: RwLock::new(record),
            changing: tokio::sync::Mutex::default(),
        }
    }

    fn read<T: Default>(&self, read: impl FnOnce(&CordonsRecord) -> T) -> T {
        self.record.read().as_ref().map(read).unwrap_or_default()
    }

    /// The cordons of `node`, by the GPU's UUID.
    pub fn on(&self, node: &str) -> BTreeMap<String, Cordon> {
        self.read(|record| record.nodes.get(node).cloned().unwrap_or_default())
    }

    /// The nodes that have a cordoned GPU.
    pub fn nodes(&self) -> Vec<String> {
        self.read(|record| record.nodes.keys().cloned().collect())
    }

    pub fn count(&self) -> usize {
        self.read(|record| record.nodes.values().map(BTreeMap::len).sum())
    }

    /// A warning if the stored record cannot be read, so that it is unknown which GPUs are
    /// cordoned.
    pub fn load_error(&self) -> Option<String> {
        let cause = self.record.read().as_ref().err().cloned()?;
        Some(format!(
            "{cause}, so workers keep the cordons that they have; fix or remove that key, and restart the leader"
        ))
    }

    /// Sets or lifts a cordon, and stores that. On an error nothing has changed.
    pub async fn set(&self, node: &str, uuid: &str, cordon: Option<Cordon>) -> Result<(), Status> {
        let _changing = self.changing.lock().await;
        if let Some(warning) = self.load_error() {
            return Err(Status::failed_precondition(warning));
        }
        let (mut record, is_added) = (self.read(CordonsRecord::clone), cordon.is_some());
        record.version = FORMAT_VERSION;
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
                "cannot write ConfigMap {STATE_OBJECT}, so the GPU's cordon is unchanged; try again: {error}"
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
    async fn version_1_is_read_and_a_damaged_record_does_not_mean_no_cordons() {
        let load = |record: &str| {
            let stored = StoredRecords::of(&[(STATE_KEY, record)]);
            Cordons::new(
                Arc::new(StateConfigMap::new(&stored, HeldLease::for_test())),
                &stored,
            )
        };
        let cordons = load(
            r#"{"version":1,"nodes":{"n":{"GPU-1":{"since":"2026-01-02T03:04:05Z","by":"me"}}}}"#,
        );
        assert_eq!(cordons.on("n")["GPU-1"].by, "me");
        assert_eq!((cordons.count(), cordons.load_error()), (1, None));
        assert!(load("{").load_error().unwrap().contains("key cordons"));
    }
}
