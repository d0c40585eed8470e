//! Keeps the config current, as its file changes and as another file comes to apply.

use std::{future, path::PathBuf, sync::Arc, time::Duration};

use tokio::{sync::watch, task::spawn_blocking, time::timeout};

use super::{
    ConfigFlags, NvidiaConfig,
    source::{pending, required},
};
use crate::files::{
    config::{self as config_file, LiveConfig},
    watch::FileWatch,
};

/// How long the folder must be unchanged before its list of names is used. While a file is being
/// saved, it can be missing or have a temporary copy.
const SETTLE: Duration = Duration::from_secs(2);

/// The file that applies, if any does, or why none can be picked.
type PickedFile = Result<Option<PathBuf>, String>;

/// Keeps `first`, which [`super::load`] gave, current until all receivers are dropped. They wake
/// only when something differs. Warnings and errors, `first`'s included, are logged here.
pub fn follow(
    flags: ConfigFlags,
    first: LiveConfig<NvidiaConfig>,
    chosen: watch::Receiver<Option<String>>,
) -> watch::Receiver<LiveConfig<NvidiaConfig>> {
    for warning in first.value.warnings() {
        tracing::warn!("{warning}");
    }
    let (sender, receiver) = watch::channel(first);
    let flags = Arc::new(flags);
    tokio::spawn(async move {
        let follower = ConfigFollower { flags, sender };
        tokio::select! {
            () = follower.sender.closed() => {}
            () = follower.run(chosen) => {}
        }
    });
    receiver
}

struct ConfigFollower {
    flags: Arc<ConfigFlags>,
    sender: watch::Sender<LiveConfig<NvidiaConfig>>,
}

impl ConfigFollower {
    async fn run(&self, mut chosen: watch::Receiver<Option<String>>) {
        let mut folder = (self.flags.folder()).map(|folder| FileWatch::new([folder.to_owned()]));
        let mut pick = self.pick(&mut chosen).await;
        let Some(folder) = &mut folder else {
            return self.follow_file(&pick).await;
        };
        loop {
            let another = async {
                loop {
                    tokio::select! {
                        Ok(()) = chosen.changed() => {}
                        _ = folder.changed() => {
                            while timeout(SETTLE, folder.changed()).await.is_ok() {}
                        }
                    }
                    let now = self.pick(&mut chosen).await;
                    if now != pick {
                        return now;
                    }
                }
            };
            let next = tokio::select! {
                () = self.follow_file(&pick) => return,
                next = another => next,
            };
            pick = next;
        }
    }

    async fn pick(&self, chosen: &mut watch::Receiver<Option<String>>) -> PickedFile {
        let (flags, name) = (self.flags.clone(), chosen.borrow_and_update().clone());
        let pick = move || flags.pick(name.as_deref()).map_err(|it| it.to_string());
        (spawn_blocking(pick).await).unwrap_or_else(|error| Err(error.to_string()))
    }

    /// Puts `pick` in force and keeps it current. Never ends.
    async fn follow_file(&self, pick: &PickedFile) {
        match pick {
            Ok(None) => self.update(Some(self.flags.defaults()), None),
            Ok(Some(path)) => {
                // An edit is checked against the text in force, if that is from this file. The
                // first read always counts as a change, because no file can equal `pending`.
                let first = LiveConfig {
                    last_good: self.sender.borrow().last_good.clone(),
                    ..pending()
                };
                let mut file = config_file::follow(required(path), first);
                while file.changed().await.is_ok() {
                    let live = file.borrow_and_update().clone();
                    let error = live.error.clone();
                    self.update((!live.value.pending).then_some(live), error);
                }
            }
            Err(error) => {
                tracing::error!("keeping the last good config: {error}");
                self.update(None, Some(error.clone()));
            }
        }
        future::pending::<()>().await;
    }

    /// Without `file`, the last good config stays.
    fn update(&self, file: Option<LiveConfig<NvidiaConfig>>, error: Option<String>) {
        let before = self.sender.borrow().clone();
        // An error here cannot happen: `load` has checked the variables, and they do not change.
        let finished = file.and_then(|file| self.flags.apply_overrides(file).ok());
        let mut live = finished.unwrap_or_else(|| before.clone());
        live.error = error;
        if live.value == before.value {
            live.value = before.value.clone();
        }
        for warning in live.value.warnings() {
            if !before.warnings.contains(&warning) {
                tracing::warn!("{warning}");
            }
        }
        if live != before {
            self.sender.send_replace(live);
        }
    }
}
