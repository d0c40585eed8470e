//! Runs the commands that admins send through the master: `gpu clear` and `gpu release`.

use std::{future, path::Path, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    provider::{Latest, ProviderContext},
    registry::WorkerProviders,
};
use crate::{
    api::v1::{self, device_command::Kind as Command, worker_message::Kind},
    files::state::StateFile,
};

/// How long the driver may take to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the end of a release is checked. That is a wall-clock time, and the clock may be set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_mins(1);

/// Until when an admin wants the GPUs' driver closed. It outlives a restart, which could otherwise
/// open the driver in the middle of a reset.
pub struct Release {
    store: StateFile<Option<Timestamp>>,
    until: watch::Sender<Option<Timestamp>>,
}

impl Release {
    pub async fn open(state_dir: &Path) -> Self {
        let (store, saved) =
            StateFile::<Option<Timestamp>>::open(state_dir.join("gpu-release.json")).await;
        let until = watch::Sender::new(saved.filter(|&until| until > Timestamp::now()));
        Self { store, until }
    }

    /// `None` while there is no release.
    pub fn subscribe(&self) -> watch::Receiver<Option<Timestamp>> {
        self.until.subscribe()
    }

    async fn set(&mut self, until: Option<Timestamp>) {
        for warning in self.store.save(until).await {
            warn!("{warning}");
        }
        if let Some(until) = until {
            info!(%until, "the GPUs are released");
        } else {
            info!("the GPUs are no longer released");
        }
        self.until.send_replace(until);
    }

    /// Cancel-safe.
    async fn expired(&self) {
        let Some(until) = *self.until.borrow() else {
            return future::pending().await;
        };
        while let Ok(left) = Duration::try_from(until.duration_since(Timestamp::now())) {
            sleep(left.min(CLOCK_CHECK_INTERVAL)).await;
        }
    }
}

pub struct CommandRunner {
    pub providers: WorkerProviders,
    pub context: ProviderContext,
    pub release: Release,
    /// The merged list of GPUs.
    pub gpu_list: Latest<Kind>,
}

impl CommandRunner {
    /// Returns the result of the newest command, and runs until that has no receiver.
    pub fn spawn(mut self) -> Latest<Kind> {
        let (results, receiver) = watch::channel(None);
        tokio::spawn(async move {
            let mut last_id = None;
            loop {
                tokio::select! {
                    () = results.closed() => return,
                    () = self.release.expired() => self.release.set(None).await,
                    Ok(()) = self.context.node_settings.changed() => {}
                }
                let command = self
                    .context
                    .node_settings
                    .borrow_and_update()
                    .as_ref()
                    .and_then(|it| it.command.clone());
                if let Some(v1::DeviceCommand { id, kind }) =
                    command.filter(|it| last_id.replace(it.id) != Some(it.id))
                {
                    let result = match self.run(kind).await {
                        Ok(cleared) => v1::DeviceCommandResult {
                            id,
                            cleared,
                            error: String::new(),
                        },
                        Err(error) => v1::DeviceCommandResult {
                            id,
                            error,
                            cleared: Vec::new(),
                        },
                    };
                    results.send_replace(Some(Kind::CommandResult(result)));
                }
            }
        });
        receiver
    }

    async fn run(&mut self, command: Option<Command>) -> Result<Vec<v1::ClearedFault>, String> {
        match command.ok_or("the worker is too old to know this command")? {
            Command::Clear(device) => {
                self.clear(Some(device.as_str()).filter(|it| !it.is_empty()))
                    .await
            }
            Command::ReleaseSeconds(seconds) => {
                self.release_for(seconds).await.map(|()| Vec::new())
            }
        }
    }

    async fn clear(&self, device: Option<&str>) -> Result<Vec<v1::ClearedFault>, String> {
        let ProviderContext {
            host_root,
            state_dir,
            ..
        } = &self.context;
        let cleared = self
            .providers
            .clear_faults(host_root, state_dir, device)
            .await;
        let cleared = cleared.map_err(|error| error.to_string())?.into_iter();
        Ok(cleared
            .map(|it| v1::ClearedFault {
                device: it.device,
                reason: it.reason,
            })
            .collect())
    }

    /// Returns once the driver is closed.
    async fn release_for(&mut self, seconds: u32) -> Result<(), String> {
        let length = SignedDuration::from_secs(seconds.into());
        let until = Timestamp::now()
            .checked_add(length)
            .ok()
            .filter(|_| seconds > 0);
        self.release.set(until).await;
        let Some(until) = until else { return Ok(()) };
        let is_closed = |message: &Option<Kind>| matches!(message, Some(Kind::Gpus(list)) if list.released_until_unix_ms == until.as_millisecond());
        match timeout(CLOSE_TIMEOUT, self.gpu_list.wait_for(is_closed)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(_)) => Err("this worker runs no GPU plugin".into()),
            Err(_) => Err(format!(
                "the driver is still open after {CLOSE_TIMEOUT:?}; a process that is stuck in it needs a reboot"
            )),
        }
    }
}
