//! What admins have chosen for a node's GPUs: a named config, cordons, and a pause. The master
//! sends them, and each provider saves them for a start without a master.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tracing::warn;

use super::cordons::CordonedGpus;
use crate::{
    api::v1::NodeSettings,
    files::{channel::send_if_changed, state::StateFile, watch::FileWatch},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdminChoices {
    /// The value of the Node's label that names a config, empty if there is no label; `None` if no
    /// master has ever said.
    config: Option<String>,
    pub cordons: CordonedGpus,
    /// The master's pool is paused.
    pub paused: bool,
}

impl AdminChoices {
    pub fn config_name(&self) -> Option<&str> {
        self.config.as_deref().filter(|name| !name.is_empty())
    }

    pub fn is_known(&self) -> bool {
        self.config.is_some()
    }
}

/// The file in which one provider saves the choices.
pub struct ChoicesFile(PathBuf);

impl ChoicesFile {
    pub fn new(state_dir: &Path, provider: &str) -> Self {
        Self(state_dir.join(provider).join("choice.json"))
    }

    /// What the worker on this node has saved.
    pub async fn read(&self) -> AdminChoices {
        StateFile::open(self.0.clone()).await.1
    }

    /// The saved choices, and then each that the master sends, once it is saved.
    pub async fn follow_master(
        self,
        mut node_settings: watch::Receiver<Option<NodeSettings>>,
    ) -> watch::Receiver<AdminChoices> {
        let (mut store, first) = StateFile::<AdminChoices>::open(self.0).await;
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
                let mut choices = sender.borrow().clone();
                choices.config = Some(settings.device_plugin_config);
                choices.paused = settings.paused;
                if !settings.cordons_unknown {
                    choices.cordons = settings.cordoned_gpus.into_iter().collect();
                }
                for warning in store.save(choices.clone()).await {
                    warn!("{warning}");
                }
                send_if_changed(&sender, choices);
            }
        });
        receiver
    }

    /// For another process: the config name that the worker on this node has saved. If the file is
    /// removed or cannot be read, the name stays.
    pub async fn follow_config_name(self) -> watch::Receiver<Option<String>> {
        let mut watch = FileWatch::new([self.0.clone()]);
        let name = |choices: AdminChoices| choices.config_name().map(str::to_owned);
        let (sender, receiver) = watch::channel(name(self.read().await));
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    () = sender.closed() => return,
                    _ = watch.changed() => {}
                }
                let choices = self.read().await;
                if choices.is_known() {
                    send_if_changed(&sender, name(choices));
                }
            }
        });
        receiver
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::write::replace_file;

    #[tokio::test]
    async fn cordons_stay_while_the_master_does_not_know_them_and_the_config_still_changes() {
        let (folder, master) = (tempfile::tempdir().unwrap(), watch::Sender::default());
        let file = ChoicesFile::new(folder.path(), "acme");
        let mut choices = file.follow_master(master.subscribe()).await;
        for (config, cordoned, cordons_unknown, expected) in [
            ("a", vec!["GPU-a".into()], false, 1),
            ("b", Vec::new(), true, 1),
            ("c", Vec::new(), false, 0),
        ] {
            master.send_replace(Some(NodeSettings {
                device_plugin_config: config.into(),
                cordoned_gpus: cordoned,
                cordons_unknown,
                ..NodeSettings::default()
            }));
            let applied = choices.wait_for(|it| it.config_name() == Some(config));
            assert_eq!(applied.await.unwrap().cordons.len(), expected);
        }
    }

    #[tokio::test]
    async fn a_file_opens_with_or_without_cordons() {
        let folder = tempfile::tempdir().unwrap();
        for (saved, cordons) in [
            (r#"{"config":"big"}"#, [].into()),
            (
                r#"{"config":"big","cordons":["GPU-a"]}"#,
                ["GPU-a".to_owned()].into(),
            ),
        ] {
            let text = format!(r#"{{"version":1,"saved":{saved}}}"#);
            replace_file(&folder.path().join("acme/choice.json"), text.as_bytes()).unwrap();
            let config = Some("big".into());
            let read = ChoicesFile::new(folder.path(), "acme").read().await;
            assert_eq!(
                read,
                AdminChoices {
                    config,
                    cordons,
                    paused: false
                }
            );
        }
    }
}
