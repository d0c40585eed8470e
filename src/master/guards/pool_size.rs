//! The number of updaters: the config's, unless an admin has set another since.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::warn;

use crate::{
    api::cluster::CallError,
    master::{
        cache::Cache,
        config::Parallelism,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::Pool,
};

const STATE_KEY: &str = "parallelism";
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct PoolSizeRecord {
    version: u32,
    resized: Parallelism,
    /// The config's value at the time of the `resize`.
    configured: Parallelism,
}

/// Resizes the pool, and stores an admin's size for the next leader.
pub struct PoolSize {
    pool: Arc<Pool>,
    cache: Arc<Cache>,
    state: Arc<StateConfigMap>,
    /// Locked for the whole of each change, so that the pool and the record agree.
    changing: tokio::sync::Mutex<()>,
}

impl PoolSize {
    pub fn new(pool: Arc<Pool>, cache: Arc<Cache>, state: Arc<StateConfigMap>) -> Self {
        Self {
            pool,
            cache,
            state,
            changing: tokio::sync::Mutex::default(),
        }
    }

    /// Restores the size that the last leader was given, unless the config's value has changed
    /// since.
    pub async fn load(&self, stored: &StoredRecords) -> Result<(), CallError> {
        match stored.parse::<PoolSizeRecord>(STATE_KEY) {
            Ok(Some(record)) if record.configured == self.cache.settings().parallelism => {
                self.pool.resize(record.resized.0);
                Ok(())
            }
            _ => self.state.update(STATE_KEY, None).await,
        }
    }

    pub fn get(&self) -> Parallelism {
        Parallelism(self.pool.size())
    }

    /// Resizes the pool, even if the size cannot be stored: fewer updaters may be just what an
    /// overloaded API server needs.
    pub async fn resize(&self, resized: Parallelism) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        self.pool.resize(resized.0);
        let configured = self.cache.settings().parallelism;
        let record = PoolSizeRecord {
            version: FORMAT_VERSION,
            resized,
            configured,
        };
        let record = (resized != configured).then(|| json!(record));
        self.state.update(STATE_KEY, record).await
    }

    /// Resizes the pool whenever the config's parallelism changes. An edit of other keys leaves an
    /// admin's size in force. Never returns.
    pub async fn follow_config(&self) {
        let mut settings = self.cache.watch_settings();
        let mut configured = settings.borrow_and_update().parallelism;
        while settings.changed().await.is_ok() {
            let edited = settings.borrow_and_update().parallelism;
            if std::mem::replace(&mut configured, edited) != edited
                && let Err(error) = self.resize(edited).await
            {
                warn!(%error, "cannot write ConfigMap {STATE_OBJECT}");
            }
        }
    }
}
