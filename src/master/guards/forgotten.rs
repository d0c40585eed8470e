//! The workers that an admin has said are gone for good, until their Nodes show that.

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
const FORMAT: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The UID of each Node, by its name.
    nodes: BTreeMap<String, String>,
}

pub enum ForgetError {
    Connected,
    Unstored(CallError),
}

pub struct Forgotten {
    store: Arc<Store>,
    state: Arc<StateConfigMap>,
    /// As it is stored.
    record: parking_lot::Mutex<Record>,
    /// Held for the whole of each change.
    changing: tokio::sync::Mutex<()>,
}

impl Forgotten {
    /// Takes up what the last leader had yet to write.
    pub fn new(store: Arc<Store>, state: Arc<StateConfigMap>, stored: &StoredRecords) -> Self {
        let record: Record = (stored.parse(STATE_KEY))
            .inspect_err(|cause| warn!("{cause}, so any `forget` must be said again"))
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
        (self.store_uid(name, uid.clone()).await).map_err(ForgetError::Unstored)?;
        if self.store.reports.forget(name, uid.as_deref()).is_err() {
            (self.store_uid(name, None).await).map_err(ForgetError::Unstored)?;
            return Err(ForgetError::Connected);
        }
        Ok(())
    }

    /// Takes the node off the stored list. That must be done before its worker is listened to again,
    /// or the next leader would strip a node that has one.
    pub async fn clear(&self, name: &str) -> Result<(), CallError> {
        if !self.record.lock().nodes.contains_key(name) {
            return Ok(());
        }
        let _changing = self.changing.lock().await;
        self.store_uid(name, None).await
    }

    async fn store_uid(&self, name: &str, uid: Option<String>) -> Result<(), CallError> {
        let mut record = self.record.lock().clone();
        record.version = FORMAT;
        record.nodes.remove(name);
        record.nodes.extend(uid.map(|uid| (name.to_owned(), uid)));
        let value = (!record.nodes.is_empty()).then(|| json!(record));
        self.state.update(STATE_KEY, value).await?;
        *self.record.lock() = record;
        Ok(())
    }
}
