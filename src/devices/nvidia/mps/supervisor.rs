//! Keeps one resource's control daemon serving.

use std::{convert::Infallible, fs::File, time::Duration};

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{
    DaemonError,
    programs::{ComputeMode, Daemon, probe, send_command, set_compute_mode},
    spec::DaemonSpec,
};
use crate::queue::{Backoff, Retries};

const RETRY: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30), 0.2);
/// A daemon that has lasted this long is started again without delay.
const STABLE_AFTER: Duration = Duration::from_mins(1);
const STARTING_PROBE_INTERVAL: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Duration = Duration::from_secs(3);
/// How long a daemon may leave probes unanswered. Its clients end with it, so one missed answer is
/// not enough to restart it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

struct DaemonSupervisor {
    spec: DaemonSpec,
    claim: Option<File>,
    /// Whether we may have changed a GPU's compute mode.
    is_exclusive: bool,
    daemon: Option<Daemon>,
}

/// After `stop` it ends the daemon, and gives the GPUs back their default mode.
pub async fn supervise(spec: DaemonSpec, stop: CancellationToken) {
    let mut supervisor = DaemonSupervisor {
        spec,
        claim: None,
        is_exclusive: false,
        daemon: None,
    };
    stop.run_until_cancelled(supervisor.serve_forever()).await;
    supervisor.finish().await;
}

impl DaemonSupervisor {
    async fn serve_forever(&mut self) {
        let mut retries = Retries::new(RETRY);
        loop {
            let began = Instant::now();
            let Err(failure) = self.serve().await;
            self.daemon = None;
            // If another daemon has the folders, it is responsible for the compute modes.
            self.is_exclusive &= !matches!(failure, DaemonError::Taken(_));
            if began.elapsed() > STABLE_AFTER {
                retries.reset();
            }
            let delay = retries.next_delay();
            error!("MPS is not serving, and is tried again in {delay:.1?}: {failure}");

            sleep(delay).await;
        }
    }

    async fn serve(&mut self) -> Result<Infallible, DaemonError> {
        let (spec, folders) = (&self.spec, &self.spec.folders);
        // The claim is taken anew, in case someone has removed the folders.
        self.claim = None;
        self.claim = Some(folders.claim()?);
        match probe(spec).await {
            Ok(()) => return Err(DaemonError::Taken(folders.pipe())),
            Err(missing @ DaemonError::Run(..)) => return Err(missing),
            Err(_) => folders.clear_pipes(),
        }
        folders.share_memory()?;
        self.is_exclusive = true;
        set_compute_modes(spec, ComputeMode::ExclusiveProcess).await?;

        let daemon = self.daemon.insert(Daemon::start(spec)?);
        let monitor = async {
            await_answer(spec, STARTING_PROBE_INTERVAL).await?;
            let limits = spec.limits();
            for limit in &limits {
                send_command(spec, limit).await?;
            }
            let _mark = folders.mark_serving()?;
            info!(gpus = spec.uuids().count(), ?limits, "MPS is serving");
            loop {
                await_answer(spec, PROBE_INTERVAL).await?;
                folders.trim_logs();
            }
        };
        tokio::select! {
            failure = daemon.ended() => Err(failure),
            failure = monitor => failure,
        }
    }

    async fn finish(self) {
        if let Some(daemon) = self.daemon {
            daemon.quit(&self.spec).await;
        }
        if self.is_exclusive {
            match set_compute_modes(&self.spec, ComputeMode::Default).await {
                Ok(()) => info!("MPS has stopped"),
                Err(failure) => {
                    warn!("MPS has stopped, but a GPU may still take only one process: {failure}");
                }
            }
        }
    }
}

async fn await_answer(spec: &DaemonSpec, interval: Duration) -> Result<(), DaemonError> {
    let began = Instant::now();
    loop {
        sleep(interval).await;
        match probe(spec).await {
            Err(_) if began.elapsed() < ANSWER_TIMEOUT => {}
            answer => return answer,
        }
    }
}

/// Tries every GPU, whatever becomes of the others.
async fn set_compute_modes(spec: &DaemonSpec, mode: ComputeMode) -> Result<(), DaemonError> {
    let results = join_all(spec.uuids().map(|uuid| set_compute_mode(uuid, mode))).await;
    results.into_iter().collect()
}
