//! Stores each `admin forget` until its Node has been updated, so that it outlives a leader.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use crate::{
    api::cluster::CallError,
    master::{
        cache::Store,
        state::{StateConfigMap, StoredRecords},
    },
};

const STATE_KEY: &str = "forgotten";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
struct ForgottenRecord {
    version: u32,
    /// The UID of each Node, by its name.
    nodes: BTreeMap<String, String>,
}

pub enum ForgetError {
    /// The node's worker is connected.
    Connected,
    /// The state ConfigMap cannot be written.
    NotStored(CallError),
}

/// The nodes whose workers have been forgotten, and whose Nodes do not show that yet.
pub struct ForgottenWorkers {
    store: Arc<Store>,
    state: Arc<StateConfigMap>,
    /// A copy of the stored record.
    record: parking_lot::Mutex<ForgottenRecord>,
    /// Locked for the whole of each change, so that changes happen one at a time.
    changing: tokio::sync::Mutex<()>,
}

impl ForgottenWorkers {
    /// Restores each `forget` that the last leader had not yet written to its Node.
    pub fn new(store: Arc<Store>, state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        let record: ForgottenRecord = (stored.parse(STATE_KEY))
            .inspect_err(|cause| warn!("{cause}, so any `forget` must be run again"))
            .ok()
            .flatten()
            .unwrap_or_default();
        for (name, uid) in &record.nodes {
            let _ = store.reports.forget(name, Some(uid));
        }
        Self {
            store,
            state,
            record: record.into(),
            changing: tokio::sync::Mutex::default(),
        }
    }

    /// Marks the node's worker as permanently gone, first in the ConfigMap and then in the store.
    pub async fn forget(&self, name: &str) -> Result<(), ForgetError> {
        let _changing = self.changing.lock().await;
        let uid = self
            .store
            .cache
            .nodes
            .get(name)
            .map(|node| node.uid.clone());
        if self.store.worker(name).connected {
            return Err(ForgetError::Connected);
        }
        (self.store_uid(name, uid.clone()).await).map_err(ForgetError::NotStored)?;
        if self.store.reports.forget(name, uid.as_deref()).is_err() {
            (self.store_uid(name, None).await).map_err(ForgetError::NotStored)?;
            return Err(ForgetError::Connected);
        }
        Ok(())
    }

    /// Takes the node off the stored list. That must be done before its worker's reports are
    /// accepted again, or the next leader would remove the labels of a node that has a worker.
    pub async fn clear(&self, name: &str) -> Result<(), CallError> {
        if !self.record.lock().nodes.contains_key(name) {
            return Ok(());
        }
        let _changing = self.changing.lock().await;
        self.store_uid(name, None).await
    }

    async fn store_uid(&self, name: &str, uid: Option<String>) -> Result<(), CallError> {
        let mut record = self.record.lock().clone();
        record.version = FORMAT_VERSION;
        record.nodes.remove(name);
        record.nodes.extend(uid.map(|uid| (name.to_owned(), uid)));
        let value = (!record.nodes.is_empty()).then(|| json!(record));
        self.state.update(STATE_KEY, value).await?;
        *self.record.lock() = record;
        Ok(())
    }
}
