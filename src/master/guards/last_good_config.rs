//! Stores the config that is in force, so that a new master can start on it after a bad edit.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tracing::warn;

use crate::{
    files::config::{LastGood, LiveConfig},
    master::{
        config::MasterConfig,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::Backoff,
};

const STATE_KEY: &str = "config";
const FORMAT: u32 = 1;
/// The ConfigMap holds 1 MiB in all. A master's config with every key and its comments has 3 kB.
const MAX_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    file: LastGood,
}

pub fn stored(stored: &StoredRecords) -> Option<LastGood> {
    let record = stored.parse::<Record>(STATE_KEY);
    let record = record.inspect_err(|cause| warn!("{cause}")).ok().flatten();
    record.map(|record| record.file)
}

/// Runs for ever.
pub async fn keep(state: &StateConfigMap, mut config: watch::Receiver<LiveConfig<MasterConfig>>) {
    let mut failures = 0_u32;
    loop {
        let file = config.borrow_and_update().last_good.clone();
        let mut record = file.map(|file| {
            json!(Record {
                version: FORMAT,
                file
            })
        });
        if (record.take_if(|record| record.to_string().len() > MAX_BYTES)).is_some() {
            warn!(
                "the config is not stored, as it is over {MAX_BYTES} bytes; a bad edit keeps a new master from starting"
            );
        }
        if let Err(error) = state.update(STATE_KEY, record).await {
            warn!(%error, "cannot store the config in ConfigMap {STATE_OBJECT}");
            sleep(Backoff::RECONNECT.delay(failures)).await;
            failures = failures.saturating_add(1);
        } else if config.changed().await.is_ok() {
            failures = 0;
        } else {
            return;
        }
    }
}
