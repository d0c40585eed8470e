//! One-off results, and `gpu clear`. They work whether or not a worker is running.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    INVENTORY_FILE, MonitorSettings, fault_file, prober::Prober, recorder::EventRecorder,
    tracker::SavedInventory,
};
use crate::{
    devices::{
        boot::boot_id,
        faults::{Fault, Faults, cache::damage_warning, file},
        nvidia::{health::ProbeResults, metrics::XidCounter, observed::ObservedGpus},
    },
    files::{
        blocking::{BlockingError, BlockingTask},
        state::StateFile,
    },
};

/// Without persistence mode, opening NVML takes seconds for each GPU.
const OPEN_TIMEOUT: Duration = Duration::from_secs(20);

/// Reads NVML once, with nothing remembered.
pub async fn once(host_root: PathBuf, settings: &MonitorSettings) -> ObservedGpus {
    let mut prober = Prober::new(
        host_root,
        SavedInventory::default(),
        EventRecorder::default(),
    );
    probe_once(&mut prober, &mut Faults::default(), settings, OPEN_TIMEOUT).await
}

/// As [`once`], but NVML has as long to open as a worker would ever give it.
pub async fn once_with_longest_timeout(
    host_root: PathBuf,
    settings: &MonitorSettings,
) -> ObservedGpus {
    let mut prober = Prober::new(
        host_root,
        SavedInventory::default(),
        EventRecorder::default(),
    );
    let time_limit = prober.supervisor.use_longest_timeout();
    probe_once(&mut prober, &mut Faults::default(), settings, time_limit).await
}

/// As [`once`], with the saved inventory, the faults and the kernel log. It writes nothing.
pub async fn status(
    host_root: PathBuf,
    state_dir: &Path,
    settings: &MonitorSettings,
) -> (ObservedGpus, Vec<Fault>, ProbeResults) {
    let (_, saved) = StateFile::open(state_dir.join(INVENTORY_FILE)).await;
    let (mut faults, warning) = read_faults(state_dir).await;
    let recorder = EventRecorder::with_log(&host_root, XidCounter::default());
    let mut prober = Prober::new(host_root, saved, recorder);
    let mut observed = probe_once(&mut prober, &mut faults, settings, OPEN_TIMEOUT).await;
    observed.warnings.extend(warning);
    (
        observed,
        faults.faults,
        prober.tracker.probes(Instant::now()),
    )
}

async fn read_faults(state_dir: &Path) -> (Faults, Option<String>) {
    let file = fault_file(state_dir);
    let read = move || {
        Ok((
            file.read()?,
            file.damaged_copy().exists().then(|| damage_warning(&file)),
        ))
    };
    let read: Result<_, StateError> = BlockingTask::default()
        .run(read)
        .await
        .unwrap_or_else(|error| Err(error.into()));
    read.unwrap_or_else(|error| {
        (
            Faults::default(),
            Some(format!("GPU faults are unknown: {error}")),
        )
    })
}

async fn probe_once(
    prober: &mut Prober,
    faults: &mut Faults,
    settings: &MonitorSettings,
    time_limit: Duration,
) -> ObservedGpus {
    prober.scan().await;
    let start = Instant::now();
    if prober.needs_nvml(settings) {
        prober.supervisor.ensure_running(&settings.nvml, 0, start);
    }
    while !prober.update_inventory(faults, Instant::now())
        && prober.needs_nvml(settings)
        && start.elapsed() < time_limit
    {
        prober.catch_up().await;
    }
    let now = Instant::now();
    prober.update_faults(faults, &settings.health, now, false);
    prober.observed(faults, settings, now)
}

#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error(transparent)]
    File(#[from] file::Error),
    #[error("the state folder: {0}")]
    Blocking(#[from] BlockingError),
}

/// Clears the faults of one device or of all, and returns them; `None` if `device` is not on
/// record. A running worker sees the change at once.
pub async fn clear(
    host_root: PathBuf,
    state_dir: &Path,
    device: Option<String>,
) -> Result<Option<Vec<Fault>>, StateError> {
    let (_, SavedInventory { inventory, .. }) =
        StateFile::open(state_dir.join(INVENTORY_FILE)).await;
    let file = fault_file(state_dir);
    let at_address = |id: &String| inventory.gpus.iter().find(|gpu| gpu.bus_id == *id);
    let device = device.map(|id| at_address(&id).map_or(id, |gpu| gpu.uuid.clone()));
    let clear = move || {
        // To clear one device the file must be readable, or the faults of the others would be lost.
        if let Some(device) = &device {
            let faults = file.read()?.faults;
            if !faults
                .iter()
                .any(|fault| [&fault.parent, &fault.device].contains(&device))
                && !inventory.gpus.iter().any(|gpu| gpu.has(device))
            {
                return Ok(None);
            }
        }
        let mut cleared = Vec::new();
        file.update(|faults| {
            let mut faults = faults.cloned().unwrap_or_default();
            faults.forget_earlier_boots(boot_id(&host_root).as_deref());
            cleared = faults.clear(device.as_deref());
            let is_named = |id: &String| device.as_ref().is_none_or(|device| device == id);
            let gpus = inventory.gpus.iter().filter(|gpu| is_named(&gpu.uuid));
            let ids = (gpus.flat_map(|gpu| [&gpu.uuid, &gpu.bus_id])).chain(
                cleared
                    .iter()
                    .map(|fault| &fault.parent)
                    .filter(|id| is_named(id)),
            );
            faults
                .cleared
                .extend(ids.map(|id| (id.clone(), Timestamp::now())));
            faults
        })?;
        Ok(Some(cleared))
    };
    BlockingTask::default().run(clear).await?
}
