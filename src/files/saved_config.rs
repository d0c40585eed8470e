//! Keeps the last good text of a config file in the state folder, so that a worker that restarts
//! while the file is bad runs as it did before.

use std::{path::Path, time::Duration};

use tokio::{sync::watch, time::sleep};
use tracing::warn;

use super::{
    channel::send_if_changed,
    config::{self, ConfigFile, ConfigSource, Error, LastGood, LiveConfig},
    state::StateFile,
};

/// How often a save that failed is tried again.
const RETRY: Duration = Duration::from_mins(1);

/// The state file that holds one config's last good text.
pub type SavedConfig = StateFile<Option<LastGood>>;

/// Opens the store of the config called `name`, and returns it with what an earlier run saved
/// there.
pub async fn open(state_dir: &Path, name: &str) -> (SavedConfig, Option<LastGood>) {
    StateFile::open(state_dir.join(format!("config/{name}.json"))).await
}

/// Loads `source` and keeps it current until all receivers are dropped. Each version is saved before
/// they see it. It is an error only if the file is bad and no good version of it is saved.
pub async fn follow<T: ConfigFile>(
    source: ConfigSource,
    state_dir: &Path,
    name: &str,
) -> Result<watch::Receiver<LiveConfig<T>>, Error> {
    let (mut store, saved) = open(state_dir, name).await;
    let first = config::load_or_last_good::<T>(&source, saved.as_ref())?;
    let mut file = config::follow(source, first.clone());
    let mut save_warnings = Vec::new();
    let (sender, receiver) = watch::channel(save(&mut store, first, &mut save_warnings).await);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = sender.closed() => return,
                Ok(()) = file.changed() => {}
                () = sleep(RETRY), if !save_warnings.is_empty() => {}
            }
            let live = file.borrow_and_update().clone();
            send_if_changed(&sender, save(&mut store, live, &mut save_warnings).await);
        }
    });
    Ok(receiver)
}

/// Saves the text of `live`, and returns `live` with the store's warnings added. Those replace
/// `save_warnings`, and the new ones are logged.
async fn save<T>(
    store: &mut SavedConfig,
    mut live: LiveConfig<T>,
    save_warnings: &mut Vec<String>,
) -> LiveConfig<T> {
    let warnings = store.save(live.last_good.clone()).await;
    for warning in warnings.iter().filter(|it| !save_warnings.contains(it)) {
        warn!("{warning}");
    }
    live.warnings.extend_from_slice(&warnings);
    *save_warnings = warnings;
    live
}
