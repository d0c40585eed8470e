//! Which mode the plugin is in. The master relays the Node's annotation, and a file remembers it.

use std::{future, path::PathBuf, time::Duration};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};
use tracing::warn;

use crate::{
    api::{
        fpga::{MODE_ANNOTATION, Mode},
        v1::NodeSettings,
    },
    files::state::StateFile,
    text::escape,
};

/// How long a worker with no saved annotation waits for the master to say whether the Node has one.
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct SavedMode {
    annotated: Option<Mode>,
}

pub struct ModeSelector {
    flag: Mode,
    saved: SavedMode,
    store: StateFile<SavedMode>,
    node_settings: watch::Receiver<Option<NodeSettings>>,
}

impl ModeSelector {
    pub async fn open(
        flag: Mode,
        file: PathBuf,
        mut node_settings: watch::Receiver<Option<NodeSettings>>,
    ) -> Self {
        let (mut store, saved) = StateFile::open(file).await;
        if let Some(load_error) = store.take_load_error() {
            warn!("{load_error}");
        }
        node_settings.mark_changed();
        Self {
            flag,
            saved,
            store,
            node_settings,
        }
    }

    pub fn mode(&self) -> Mode {
        self.saved.annotated.unwrap_or(self.flag)
    }

    /// Waits a while for the master's first settings. In the wrong mode, the plugin would hand out
    /// hardware that pods hold under another name.
    pub async fn wait_for_settings(&mut self) {
        if self.saved.annotated.is_none() {
            let _ = timeout(
                SETTINGS_TIMEOUT,
                self.node_settings.wait_for(Option::is_some),
            )
            .await;
        }
        self.apply_settings().await;
    }

    /// Waits until the mode changes.
    pub async fn changed(&mut self) {
        let before = self.mode();
        while self.mode() == before {
            if self.node_settings.changed().await.is_err() {
                return future::pending().await;
            }
            self.apply_settings().await;
        }
    }

    /// Applies and saves the mode in the master's newest settings.
    async fn apply_settings(&mut self) {
        let received =
            (self.node_settings.borrow_and_update().as_ref()).map(|it| it.fpga_mode.clone());
        let Some(value) = received else { return };
        let annotated = Mode::from_str(&value, false).ok();
        if annotated.is_none() && !value.is_empty() {
            let (value, mode) = (escape(&value), self.mode());
            warn!(
                value,
                "{MODE_ANNOTATION} must be af, region or regiondevel; the mode stays {mode}"
            );
            return;
        }
        self.saved = SavedMode { annotated };
        for warning in self.store.save(self.saved).await {
            warn!("{warning}");
        }
    }
}
