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
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    resized: Parallelism,
    /// What the config said at the time.
    configured: Parallelism,
}

pub struct PoolSize {
    pool: Arc<Pool>,
    cache: Arc<Cache>,
    state: Arc<StateConfigMap>,
    /// Held for the whole of each change, so that the pool and the record agree.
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

    /// Takes up the size that the last leader was given, unless the config has changed since.
    pub async fn load(&self, stored: &StoredRecords) -> Result<(), CallError> {
        match stored.parse::<Record>(STATE_KEY) {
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

    /// The pool is resized even if that cannot be stored: it may be what the API server needs.
    pub async fn resize(&self, resized: Parallelism) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        self.pool.resize(resized.0);
        let configured = self.cache.settings().parallelism;
        let record = Record {
            version: FORMAT,
            resized,
            configured,
        };
        let record = (resized != configured).then(|| json!(record));
        self.state.update(STATE_KEY, record).await
    }

    /// Runs for ever. An edit of other keys leaves an admin's size in force.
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
