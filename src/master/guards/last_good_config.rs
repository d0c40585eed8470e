//! Stores the config that is in force, so that a new master can start on it after a bad edit.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;
use tracing::warn;

use crate::{
    files::config::{LastGood, LiveConfig},
    master::{
        config::MasterConfig,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Retries},
};

const STATE_KEY: &str = "config";
const FORMAT_VERSION: u32 = 1;
/// The whole ConfigMap holds 1 MiB. A master's config with every key and its comments has 3 kB.
const MAX_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct ConfigRecord {
    version: u32,
    #[serde(flatten)]
    file: LastGood,
}

/// The config that the last leader stored, if there is one and it can be read.
pub fn stored(stored: &StoredRecords) -> Option<LastGood> {
    let record = stored.parse::<ConfigRecord>(STATE_KEY);
    let record = record.inspect_err(|cause| warn!("{cause}")).ok().flatten();
    record.map(|record| record.file)
}

/// Stores each new good config. Runs for as long as the config is followed.
pub async fn keep_storing(
    state: &StateConfigMap,
    mut config: watch::Receiver<LiveConfig<MasterConfig>>,
) {
    let mut retries = Retries::new(Backoff::RECONNECT);
    loop {
        let file = config.borrow_and_update().last_good.clone();
        let mut record = file.map(|file| {
            json!(ConfigRecord {
                version: FORMAT_VERSION,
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
            retries.wait().await;
        } else if config.changed().await.is_ok() {
            retries.reset();
        } else {
            return;
        }
    }
}
