//! The loop that monitors the GPUs in a worker.

use std::{future, path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    INVENTORY_FILE, MonitorSettings, ProbeMode, prober::Prober, recorder::EventRecorder,
    tracker::SavedInventory,
};
use crate::{
    devices::{
        faults::{Faults, cache::FaultCache},
        kernel_log::LogCursor,
        nvidia::{metrics::XidCounter, observed::ObservedGpus},
    },
    files::{channel::send_if_changed, state::StateFile},
};

const FIRST_RESULT_DEADLINE: Duration = Duration::from_millis(4500);
/// How long NVML may take to open before the GPUs count as not answering.
const START_TIMEOUT: Duration = Duration::from_secs(20);
const SCAN_INTERVAL: Duration = Duration::from_secs(3);
/// How often the monitor checks for GPUs that have stopped answering.
const TICK: Duration = Duration::from_secs(1);

/// What is known of the GPUs, from now until the receiver is dropped. It is `None` only for the
/// first five seconds at most. Must be called inside a tokio runtime.
pub fn follow(
    host_root: PathBuf,
    state_dir: PathBuf,
    mut settings: watch::Receiver<MonitorSettings>,
    xids: XidCounter,
) -> watch::Receiver<Option<Arc<ObservedGpus>>> {
    let (sender, receiver) = watch::channel(None);
    let first_result_due = Instant::now() + FIRST_RESULT_DEADLINE;
    tokio::spawn(async move {
        let (store, saved) = StateFile::open(state_dir.join(INVENTORY_FILE)).await;
        let recorder = EventRecorder::with_log(&host_root, xids);
        let mut monitor = Monitor {
            prober: Prober::new(host_root, saved, recorder),
            is_reopening: false,
            settings: settings.borrow_and_update().clone(),
            store,
            saved_cursor: None,
            state_dir,
            fault_cache: None,
            scan_due: Instant::now(),
            first_result_due: Some(first_result_due),
            open_deadline: Some(Instant::now() + START_TIMEOUT),
            last_read: None,
        };
        loop {
            if let Some(observed) = monitor.step().await {
                let observed = Some(Arc::new(observed));
                send_if_changed(&sender, observed);
            }
            tokio::select! {
                () = monitor.wait() => {}
                Ok(()) = settings.changed() => monitor.configure(settings.borrow_and_update().clone()),
                () = sender.closed() => return,
            }
        }
    });
    receiver
}

struct Monitor {
    prober: Prober,
    settings: MonitorSettings,
    store: StateFile<SavedInventory>,
    /// The kernel log's cursor in `store`, and since when it has been there.
    saved_cursor: Option<(Instant, Option<LogCursor>)>,
    state_dir: PathBuf,
    /// Opened with the first GPU, so that other nodes do not pay for it.
    fault_cache: Option<FaultCache>,
    scan_due: Instant,
    /// When the first result must be published. `None` once it has been.
    first_result_due: Option<Instant>,
    /// When NVML must have opened. `None` once it has answered or failed.
    open_deadline: Option<Instant>,
    /// In labels-only mode, when NVML was last read or given up.
    last_read: Option<LastRead>,
    /// A release is over, and NVML has yet to answer or fail.
    is_reopening: bool,
}

#[derive(Clone, Copy)]
struct LastRead {
    at: Instant,
    /// NVML answered, and nothing has happened since that calls for another read.
    is_current: bool,
}

impl Monitor {
    fn configure(&mut self, settings: MonitorSettings) {
        self.is_reopening |= self.settings.is_released;
        if settings.nvml != self.settings.nvml || settings.is_released != self.settings.is_released
        {
            self.prober.supervisor.stop();
            self.restart_probing();
        }
        self.settings = settings;
    }

    fn restart_probing(&mut self) {
        self.prober.supervisor.restart_probing(Instant::now());
        if let Some(read) = &mut self.last_read {
            read.is_current = false;
        }
    }

    async fn wait(&mut self) {
        let is_busy = self.prober.needs_nvml(&self.settings) || self.settings.is_released;
        let tick = is_busy.then(|| Instant::now() + TICK);
        let due = tick
            .into_iter()
            .chain(self.first_result_due)
            .fold(self.scan_due, Instant::min);
        let written = async {
            match &mut self.fault_cache {
                Some(cache) => cache.changed().await,
                None => future::pending().await,
            }
        };
        tokio::select! {
            () = self.prober.listen() => {}
            () = written => {}
            () = sleep_until(due) => {}
        }
    }

    /// Returns `None` until NVML has answered or the first result is due.
    async fn step(&mut self) -> Option<ObservedGpus> {
        if self.scan_due <= Instant::now() {
            if self.prober.scan().await {
                self.restart_probing();
            }
            self.scan_due = Instant::now() + SCAN_INTERVAL;
        }
        self.read_faults().await;
        let needs_nvml = self.prober.needs_nvml(&self.settings) && !self.settings.is_released;
        if self.settings.is_released {
            self.prober.release();
        }
        if self.prober.supervisor.session().is_some() {
            self.prober.catch_up().await;
        }

        let (now, none) = (Instant::now(), Faults::default());
        let faults = self
            .fault_cache
            .as_ref()
            .map_or(&none, |cache| &cache.faults);
        let answered = self.prober.update_inventory(faults, now);
        let as_of = self.manage_helper(needs_nvml, answered, now);
        for deadline in [&mut self.first_result_due, &mut self.open_deadline] {
            deadline.take_if(|due| answered || !needs_nvml || *due <= now);
        }

        if self.fault_cache.is_none() {
            self.read_faults().await;
        }
        let mut settings = self.settings.clone();
        self.is_reopening &= needs_nvml && !answered;
        settings.is_released |= self.is_reopening;
        if let Some(cache) = &mut self.fault_cache {
            let is_starting = self.open_deadline.is_some();
            (self.prober).update_faults(&mut cache.faults, &settings.health, as_of, is_starting);
            cache.sync().await;
        }
        let faults = self
            .fault_cache
            .as_ref()
            .map_or(&none, |cache| &cache.faults);
        let mut observed = self.prober.observed(faults, &settings, as_of);
        observed.is_starting = self.open_deadline.is_some();
        observed.warnings.extend(
            self.fault_cache
                .as_ref()
                .and_then(|cache| cache.warning.clone()),
        );
        if self.first_result_due.is_some() {
            return None;
        }
        observed.warnings.extend(self.save(now).await);
        Some(observed)
    }

    /// Returns warnings. In a storm the log's cursor moves at every step, so it is saved once a tick.
    async fn save(&mut self, now: Instant) -> Vec<String> {
        let mut saved = self.prober.tracker.saved.clone();
        match &self.saved_cursor {
            Some((at, cursor)) if now - *at < TICK || *cursor == saved.kernel_log => {
                saved.kernel_log.clone_from(cursor);
            }
            _ => self.saved_cursor = Some((now, saved.kernel_log.clone())),
        }
        self.store.save(saved).await
    }

    /// Starts or stops the helper. Returns the time from which the age of the probes is measured.
    fn manage_helper(&mut self, needs_nvml: bool, answered: bool, now: Instant) -> Instant {
        let mut can_idle = false;
        if let ProbeMode::LabelsOnly { interval } = self.settings.mode {
            if answered {
                let is_current = self.prober.session().is_some();
                self.last_read = Some(LastRead {
                    at: now,
                    is_current,
                });
            }
            let is_recent =
                |read: LastRead| interval.is_none_or(|interval| now - read.at < interval);
            can_idle = self
                .last_read
                .is_some_and(|read| read.is_current && is_recent(read));
        } else if answered {
            self.last_read = None;
        }
        if can_idle || !needs_nvml {
            self.prober.supervisor.stop();
        } else {
            let on_bus = self.prober.pci.gpu_count().unwrap_or(0);
            self.prober
                .supervisor
                .ensure_running(&self.settings.nvml, on_bus, now);
        }
        self.last_read
            .filter(|_| needs_nvml)
            .map_or(now, |read| read.at)
    }

    async fn read_faults(&mut self) {
        let has_gpus = !self.prober.tracker.saved.inventory.gpus.is_empty()
            || self.prober.pci.gpu_count() > Some(0);
        if self.fault_cache.is_none() && has_gpus {
            self.fault_cache = Some(FaultCache::new(super::fault_file(&self.state_dir)));
        }
        let Some(cache) = &mut self.fault_cache else {
            return;
        };
        let before = cache.faults.cleared.clone();
        cache.sync().await;
        // After a clear, a restart must not read the line that caused the fault again.
        if cache.faults.cleared != before {
            self.saved_cursor = None;
        }
        let results = self.prober.tracker.probes(Instant::now());
        let gpus = &self.prober.tracker.saved.inventory.gpus;
        let answers = |id| {
            gpus.iter()
                .any(|it| [&it.uuid, &it.bus_id].contains(&id) && results.contains_key(&it.uuid))
        };
        let mut cleared = cache.faults.cleared.iter();
        if cleared.any(|(id, at)| before.get(id) != Some(at) && !answers(id)) {
            self.restart_probing();
        }
    }
}
