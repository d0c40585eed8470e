//! Keeps a report current: wakes the sources, and puts together what they find.

use std::{
    collections::BTreeMap, future, io, os::fd::OwnedFd, path::PathBuf, sync::Arc, time::Duration,
};

use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{
    Host, SOURCES,
    compose::{bounded_warnings, compose},
    custom::RuleFile,
    dropin::{DropInFile, REMOVAL_DELAY},
    findings::Findings,
    local::FeatureFile,
    source::FeatureSource,
    task::{SourceTask, SourceUpdate, sleep_for},
    uevent::Uevents,
};
use crate::{
    devices::DeviceFindings,
    features::Report,
    files::blocking,
    worker::config::{ConfigUpdates, WorkerConfig},
};

/// Sources that are woken together get this long to land in one report.
const BATCH_WINDOW: Duration = Duration::from_millis(15);

/// The newest report. It is `None` until the first scan is over.
pub type ReportUpdates = watch::Receiver<Option<Arc<Report>>>;
/// `None` until every provider has a first result, which the first report waits for.
type DeviceUpdates = watch::Receiver<Option<Vec<DeviceFindings>>>;
type ReportSender = watch::Sender<Option<Arc<Report>>>;

/// Scans until every receiver is dropped. The value is `None` until the first pass has ended, and
/// changes only when the report does. Last good values are kept under `state_dir`.
pub fn follow(
    host: Host,
    state_dir: PathBuf,
    config: ConfigUpdates,
    devices: DeviceUpdates,
) -> ReportUpdates {
    follow_with(
        SOURCES,
        Uevents::kernel_socket(),
        host,
        state_dir,
        config,
        devices,
    )
}

pub(super) fn follow_with(
    sources: &'static [FeatureSource],
    uevents: io::Result<OwnedFd>,
    host: Host,
    state_dir: PathBuf,
    config: ConfigUpdates,
    devices: DeviceUpdates,
) -> ReportUpdates {
    let (reports, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let host = Arc::new(host);
        let (sender, updates) = mpsc::channel(sources.len() + 4);
        let mut wakes = BTreeMap::<&str, Arc<Notify>>::new();
        let mut task = |name| SourceTask {
            host: Arc::clone(&host),
            state_dir: state_dir.clone(),
            config: config.clone(),
            wake: Arc::clone(wakes.entry(name).or_default()),
            updates: sender.clone(),
        };
        let mut tasks = JoinSet::new();
        for source in sources {
            tasks.spawn(task(source.name).follow_source(source));
        }
        for folder in FeatureFile::folders(&host) {
            tasks.spawn(task(folder.name).follow_folder::<FeatureFile>(folder));
        }
        for folder in RuleFile::folders(&host) {
            tasks.spawn(task(folder.name).follow_folder::<RuleFile>(folder));
        }
        tasks.spawn(forward_devices(devices, config.clone(), sender));
        tokio::select! {
            () = reports.closed() => {}
            () = publish(sources, wakes.len() + 1, updates, config.clone(), &reports) => {}
            () = wake_periodically(&wakes, config) => {}
            () = wake_on_hotplug(sources, &wakes, uevents) => {}
        }
    });
    receiver
}

/// Forwards the device providers' findings. They do not depend on the config, so they are sent
/// again with each new one.
async fn forward_devices(
    mut devices: DeviceUpdates,
    mut configs: ConfigUpdates,
    updates: mpsc::Sender<SourceUpdate>,
) {
    loop {
        let config = Arc::clone(&configs.borrow_and_update().value);
        let findings = devices.borrow_and_update().clone();
        if let Some(findings) = findings.map(Findings::of_devices) {
            let source = "devices";
            let _ = updates
                .send(SourceUpdate {
                    source,
                    config,
                    findings,
                })
                .await;
        }
        tokio::select! {
            Ok(()) = devices.changed() => {}
            Ok(()) = configs.changed() => {}
            else => return,
        }
    }
}

async fn wake_periodically(wakes: &BTreeMap<&str, Arc<Notify>>, mut config: ConfigUpdates) {
    loop {
        let interval = config.borrow_and_update().value.core.interval();
        tokio::select! {
            () = sleep_for(interval) => wakes.values().for_each(|wake| wake.notify_one()),
            // The sources notice this for themselves.
            Ok(()) = config.changed() => {}
        }
    }
}

async fn wake_on_hotplug(
    sources: &[FeatureSource],
    wakes: &BTreeMap<&str, Arc<Notify>>,
    socket: io::Result<OwnedFd>,
) {
    let listen = async {
        let mut uevents = Uevents::new(socket?)?;
        loop {
            let affected = uevents.next().await?;
            let to_rescan = sources.iter().filter(|s| affected.includes(s.name));
            for wake in to_rescan.filter_map(|source| wakes.get(source.name)) {
                wake.notify_one();
            }
        }
    };
    let Err(error): io::Result<std::convert::Infallible> = listen.await;
    tracing::warn!(
        %error,
        "cannot listen for hotplug events, so new devices are seen only every core.sleepInterval"
    );
    future::pending::<()>().await;
}

async fn publish(
    sources: &'static [FeatureSource],
    expected: usize,
    mut updates: mpsc::Receiver<SourceUpdate>,
    config: ConfigUpdates,
    reports: &ReportSender,
) {
    let mut latest = BTreeMap::<&str, SourceUpdate>::new();
    let mut logged = Vec::new();
    // `--oneshot` sends only the first report, so that one waits to see whether a removal lasts.
    let mut first_report_due = Some(Instant::now() + REMOVAL_DELAY * 2);
    loop {
        tokio::select! {
            Some(first) = updates.recv() => {
                latest.insert(first.source, first);
                sleep(BATCH_WINDOW).await;
            }
            () = sleep_until(first_report_due.unwrap_or_else(Instant::now)), if first_report_due.is_some() => {
                first_report_due = None;
            }
            else => return,
        }
        while let Ok(more) = updates.try_recv() {
            latest.insert(more.source, more);
        }

        // Findings from before a config change would lack the sets that new rules count on.
        let live = config.borrow().clone();
        let is_current = |update: &&SourceUpdate| Arc::ptr_eq(&update.config, &live.value);
        let current = latest.values().filter(is_current);
        let findings: Vec<Findings> = current.map(|update| update.findings.clone()).collect();
        let provisional = findings.iter().any(|findings| findings.provisional);
        if findings.len() < expected || (provisional && first_report_due.is_some()) {
            continue;
        }
        first_report_due = None;

        let mut report = compose_safely(sources, findings, Arc::clone(&live.value)).await;
        for warning in report.warnings.iter().filter(|&new| !logged.contains(new)) {
            tracing::warn!("{warning}");
        }
        logged.clone_from(&report.warnings);
        // The task that reloads the config has logged these already.
        let refused = live
            .error
            .map(|error| format!("the last good config stays: {error}"));
        let about_config = refused.into_iter().chain(live.warnings);
        report.warnings =
            bounded_warnings(&about_config.chain(report.warnings).collect::<Vec<_>>());
        reports.send_if_modified(|last| {
            let differs = last.as_deref() != Some(&report);
            if differs {
                *last = Some(Arc::new(report));
            }
            differs
        });
    }
}

/// Users' rules may be slow, so they run off the runtime, and a panic costs only their labels.
async fn compose_safely(
    sources: &'static [FeatureSource],
    findings: Vec<Findings>,
    config: Arc<WorkerConfig>,
) -> Report {
    let inputs = Arc::new((findings, config));
    let shared = Arc::clone(&inputs);
    blocking::run_to_end(move || compose(sources, &shared.0, &shared.1, Ok(())))
        .await
        .unwrap_or_else(|error| compose(sources, &inputs.0, &inputs.1, Err(error.to_string())))
}
