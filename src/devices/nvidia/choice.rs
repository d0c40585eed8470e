//! Which named config the Node's label picks, and which GPUs are cordoned. The master sends both,
//! and they are saved in a file for the next start.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use crate::{
    api::v1::NodeSettings,
    devices::resource::CordonedDevices,
    files::{channel::send_if_changed, state::StateFile, watch::Watch},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// The label's value, empty if there is no label; `None` if no master has ever said.
    config: Option<String>,
    pub cordons: CordonedDevices,
}

impl Choice {
    pub fn name(&self) -> Option<&str> {
        self.config.as_deref().filter(|name| !name.is_empty())
    }

    pub fn is_known(&self) -> bool {
        self.config.is_some()
    }
}

fn file(state_dir: &Path) -> PathBuf {
    state_dir.join("nvidia/choice.json")
}

/// The cordons that the worker on this node has saved.
pub async fn saved_cordons(state_dir: &Path) -> CordonedDevices {
    saved(state_dir).await.cordons
}

/// What an earlier run saved.
async fn saved(state_dir: &Path) -> Choice {
    StateFile::open(file(state_dir)).await.1
}

/// The remembered choice, and then each that the master relays, once it is saved.
pub async fn follow(
    state_dir: &Path,
    mut node_settings: watch::Receiver<Option<NodeSettings>>,
) -> watch::Receiver<Choice> {
    let (mut store, first) = StateFile::<Choice>::open(file(state_dir)).await;
    // While the master is away, this warning is the only sign that cordons have been lost.
    if let Some(load_error) = store.take_load_error() {
        warn!("{load_error}");
    }
    let (sender, receiver) = watch::channel(first);
    tokio::spawn(async move {
        while node_settings.changed().await.is_ok() {
            let Some(settings) = node_settings.borrow_and_update().clone() else {
                continue;
            };
            let choice = Choice {
                config: Some(settings.device_plugin_config),
                cordons: settings.cordoned_gpus.into_iter().collect(),
            };
            for warning in store.save(choice.clone()).await {
                warn!("{warning}");
            }
            send_if_changed(&sender, choice);
        }
    });
    receiver
}

/// For another process: the config name that the worker on this node has saved. If the file is
/// removed or cannot be read, the name stays.
pub async fn follow_saved(state_dir: PathBuf) -> watch::Receiver<Option<String>> {
    let mut watch = Watch::new([file(&state_dir)]);
    let name = |choice: Choice| choice.name().map(str::to_owned);
    let (sender, receiver) = watch::channel(name(saved(&state_dir).await));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = sender.closed() => return,
                _ = watch.changed() => {}
            }
            let choice = saved(&state_dir).await;
            if choice.is_known() {
                send_if_changed(&sender, name(choice));
            }
        }
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::write::replace_file;

    #[tokio::test]
    async fn the_file_of_each_release_opens() {
        let folder = tempfile::tempdir().unwrap();
        for (saved_then, cordons) in [
            (r#"{"config":"big"}"#, [].into()),
            (
                r#"{"config":"big","cordons":["GPU-a"]}"#,
                ["GPU-a".to_owned()].into(),
            ),
        ] {
            let text = format!(r#"{{"version":1,"saved":{saved_then}}}"#);
            replace_file(&file(folder.path()), text.as_bytes()).unwrap();
            let config = Some("big".into());
            assert_eq!(saved(folder.path()).await, Choice { config, cordons });
        }
    }
}
