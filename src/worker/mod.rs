//! The part that runs on every node: it finds out what the machine has, and tells the master.

mod assignments;
pub mod config;
pub mod discovery;
mod flags;
mod health;
mod kubelet;
mod notifier;
pub mod reporter;
pub mod topology;

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::info;

pub use self::flags::{HostFlags, Options};
use self::{
    config::WorkerConfig,
    health::WorkerHealth,
    reporter::{ReportError, Reporter, SideChannel},
};
use crate::{
    devices::{
        ProviderContext, ProviderError, Release, RunningDevices, WorkerMode,
        holders::AssignmentSender,
    },
    files::{config as config_file, root::HostRootError, saved_config},
    ops::{
        VERSION, http,
        listener::{ListenError, Listener},
    },
};

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("{0}; fix the config, or name another with --config")]
    Config(#[from] config_file::Error),
    #[error(transparent)]
    Devices(#[from] ProviderError),
    #[error("the check of the devices' health has stopped, which is a bug in nodemark")]
    HealthEnded,
    #[error(transparent)]
    HostRoot(#[from] HostRootError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Report(#[from] ReportError),
}

/// Runs until `stop`, or with `--oneshot` until the report is accepted.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), WorkerError> {
    let host = options.host.host(options.node_name.clone())?;
    let (state_dir, kubelet_dir) = (options.state_dir(), options.kubelet_dir());
    let config =
        saved_config::follow::<WorkerConfig>(options.host.config(), &state_dir, "worker").await?;
    let listen = options.http_listen.filter(|_| !options.oneshot);
    let listener = listen
        .map(|address| Listener::bind(address, "--http-listen"))
        .transpose()?;
    let shadow = options.shadow.then_some(true);
    info!(
        version = VERSION,
        node = options.node_name,
        shadow,
        "starting"
    );

    let settings = watch::Sender::default();
    let device_plugin_dir = options.device_plugin_dir();
    let (assignments, release) = (AssignmentSender::default(), Release::open(&state_dir).await);
    let context = ProviderContext {
        assignments: assignments.subscribe(),
        release: release.subscribe(),
        node_name: options.node_name.clone(),
        host_root: host.root.clone(),
        kubelet_dir: kubelet_dir.clone(),
        state_dir: state_dir.clone(),
        node_settings: settings.subscribe(),
        worker_mode: options.worker_mode(),
    };
    let follow_assignments =
        assignments::follow(kubelet_dir.clone(), device_plugin_dir.clone(), assignments);
    let _assignments = AbortOnDropHandle::new(tokio::spawn(follow_assignments));
    let devices = RunningDevices::start(&options.providers, &context, release).await?;
    let reports = discovery::follow(
        host.clone(),
        state_dir.clone(),
        config.clone(),
        devices.findings.clone(),
    );
    let health = Arc::new(WorkerHealth::new(
        reports.clone(),
        config.clone(),
        &options.providers,
    ));
    let _http = listener.map(|listener| {
        AbortOnDropHandle::new(tokio::spawn(http::serve(listener, health.clone())))
    });
    let _plugins = (context.worker_mode == WorkerMode::Serve)
        .then(|| devices.serve(device_plugin_dir.clone(), health.devices.clone()));
    let boot_id = host.boot_id();
    let topology = topology::follow(
        options.topology,
        host,
        &kubelet_dir,
        &device_plugin_dir,
        &state_dir,
        options.oneshot,
        health.topology.clone(),
    )
    .await?;

    let mut reporter = Reporter {
        master_flags: options.master_flags,
        node: options.node_name,
        boot_id,
        reports,
        side_channels: vec![topology.clone()],
        settings,
        config,
        metrics: health.reporter.clone(),
    };
    let result = if options.oneshot {
        // A single probe says too little about health, so the devices' messages are not sent.
        let time_limit = options.oneshot_timeout.positive().unwrap_or(Duration::MAX);
        let report = oneshot(reporter, topology, devices.awaits_settings, time_limit);
        (stop.run_until_cancelled(report).await).unwrap_or(Err(ReportError::Interrupted))
    } else {
        reporter.side_channels.extend_from_slice(&devices.messages);
        tokio::select! {
            () = stop.cancelled() => Ok(()),
            error = reporter.report_for_ever() => Err(error),
            () = devices.failed() => return Err(WorkerError::HealthEnded),
        }
    };
    Ok(result?)
}

/// Reports once, and a second time if the Node's settings in the master's answer change the labels.
async fn oneshot(
    mut reporter: Reporter,
    mut topology: SideChannel,
    awaits_settings: bool,
    time_limit: Duration,
) -> Result<(), ReportError> {
    // Without `--topology`, this ends at once.
    drop(topology.wait_for(Option::is_some).await);
    reporter.report_once(time_limit).await?;
    if awaits_settings && reporter.settings_changed_report().await {
        reporter.report_once(time_limit).await?;
    }
    Ok(())
}
