//! Joins the GPU monitor, the config and the host's files, and tells the kubelet and the master.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    NAME,
    config::{self, NvidiaConfig},
    facts::HostFacts,
    flags::NvidiaFlags,
    host_scan::HostScan,
    inventory::Inventory,
    monitor,
    observed::{GpuPresence, ObservedGpus},
    operator::{self, OperatorGate},
    report::{ReportedLabels, config_for_labels},
    resources,
};
use crate::{
    devices::{
        admin_choices::{AdminChoices, ChoicesFile},
        cordons::CordonedGpus,
        health::UnhealthyReasons,
        provider::{DeviceFindings, ProviderContext, ProviderOutputs, WorkerMode},
        publisher::Publisher,
    },
    files::{
        blocking::BlockingTask,
        channel::send_if_changed,
        config::LiveConfig,
        saved_config::{self, SavedConfig},
        state::StateFile,
    },
};

/// How often the host's files are read, and the CDI specs checked.
const HOST_INTERVAL: Duration = Duration::from_secs(5);
/// How long a worker with no saved choice of config waits for the master, before it offers the GPUs
/// by the default one.
const CHOICE_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs until the findings have no receiver. Only a bad config is an error.
pub async fn start(
    flags: NvidiaFlags,
    context: ProviderContext,
    config_error: Gauge,
) -> Result<ProviderOutputs, config::Error> {
    let file = ChoicesFile::new(&context.state_dir, NAME);
    let choices = file.follow_master(context.node_settings.clone()).await;
    let choice = choices.borrow().clone();

    let (config_store, stored) = saved_config::open(&context.state_dir, config::SAVED_NAME).await;
    let first = config::load_or_last_good(&flags.config, choice.config_name(), stored.as_ref())?;
    let settings = watch::Sender::new(flags.settings(&context.host_root, &first.value));
    let name = watch::Sender::new(choice.config_name().map(str::to_owned));
    let (store, reported) =
        StateFile::<ReportedLabels>::open(context.state_dir.join("nvidia/labels.json")).await;
    let (root, state_dir) = (context.host_root.clone(), context.state_dir.clone());
    let service = GpuService {
        observed: monitor::follow(root, state_dir, settings.subscribe()),
        settings,
        config: config::follow(flags.config.clone(), first, name.subscribe()),
        config_store,
        awaits_choice_since: (flags.config.folder().is_some() && !choice.is_known())
            .then(Instant::now),
        name,
        choices,
        facts: reported.facts.clone(),
        not_ready: UnhealthyReasons::new(),
        reported,
        store,
        task: BlockingTask::default(),
        gate: OperatorGate::new(
            (flags.config.gpu_operator).then(|| operator::follow(context.host_root.clone())),
        ),
        publisher: Publisher::default(),
        findings: watch::Sender::default(),
        offered: None,
        offer_warnings: Vec::new(),
        config_error,
        flags,
        context,
    };
    let outputs = ProviderOutputs {
        findings: Some(service.findings.subscribe()),
        awaits_settings: service.awaits_choice_since.is_some(),
        ..service.publisher.outputs()
    };
    tokio::spawn(service.run());
    Ok(outputs)
}

/// All that the resources are made from.
#[derive(PartialEq)]
struct OfferInputs {
    inventory: Arc<Inventory>,
    unhealthy: UnhealthyReasons,
    config: Arc<NvidiaConfig>,
    facts: HostFacts,
}

struct GpuService {
    flags: NvidiaFlags,
    context: ProviderContext,
    observed: watch::Receiver<Option<Arc<ObservedGpus>>>,
    settings: watch::Sender<monitor::MonitorSettings>,
    config: watch::Receiver<LiveConfig<NvidiaConfig>>,
    config_store: SavedConfig,
    choices: watch::Receiver<AdminChoices>,
    name: watch::Sender<Option<String>>,
    /// Since when it has waited for the master to say which named config applies.
    awaits_choice_since: Option<Instant>,
    facts: HostFacts,
    not_ready: UnhealthyReasons,
    reported: ReportedLabels,
    store: StateFile<ReportedLabels>,
    task: BlockingTask<HostScan>,
    gate: OperatorGate,
    publisher: Publisher,
    /// What the published offer was made from.
    offered: Option<OfferInputs>,
    /// Why devices are missing from the offer.
    offer_warnings: Vec<String>,
    findings: watch::Sender<Option<DeviceFindings>>,
    config_error: Gauge,
}

impl GpuService {
    async fn run(mut self) {
        loop {
            let has_gpus = self.step().await;
            let now = Instant::now();
            let time_limit = self.awaits_choice_since.map(|since| since + CHOICE_TIMEOUT);
            let due = time_limit
                .filter(|&end| end > now)
                .unwrap_or(now + HOST_INTERVAL);
            tokio::select! {
                () = self.findings.closed() => return,
                Ok(()) = self.observed.changed() => {}
                Ok(()) = self.config.changed() => {}
                Ok(()) = self.choices.changed() => self.choose(),
                () = self.gate.changed() => {}
                () = sleep_until(due), if has_gpus => {}
            }
        }
    }

    fn choose(&mut self) {
        let choice = self.choices.borrow_and_update().clone();
        send_if_changed(&self.name, choice.config_name().map(str::to_owned));
        // On the first choice the config is loaded here. The follower would go on giving the
        // default one for a moment, and labels would flap.
        let flags = &self.flags.config;
        if self.awaits_choice_since.take().is_none() {
            return;
        }
        // The default config was only a stand-in, so it does not count as the last good version of
        // the chosen one.
        let in_force = self.config.borrow().last_good.clone();
        let earlier = in_force.filter(|it| flags.picks(choice.config_name(), it));
        if let Ok(first) = config::load_or_last_good(flags, choice.config_name(), earlier.as_ref())
        {
            self.config = config::follow(flags.clone(), first, self.name.subscribe());
        }
    }

    /// The config, with the roots that the GPU Operator has named.
    fn config(&mut self) -> LiveConfig<NvidiaConfig> {
        let mut live = self.config.borrow_and_update().clone();
        self.config_error.set(live.error.is_some().into());
        self.gate.refresh();
        if let Some(roots) = &self.gate.roots {
            live.value = Arc::new(live.value.with_roots(roots));
        }
        live
    }

    /// Returns whether there may be GPUs, without which there is no need to look again.
    async fn step(&mut self) -> bool {
        let mut live = self.config();
        (live.warnings).extend(self.config_store.save(live.last_good.clone()).await);
        let settings = (self.flags).settings(&self.context.host_root, &live.value);
        send_if_changed(&self.settings, settings);
        let Some(observed) = self.observed.borrow_and_update().clone() else {
            return false;
        };
        if observed.is_starting && self.context.worker_mode == WorkerMode::Once {
            // There will be only one report, so it waits for NVML.
            return false;
        }

        let mut warnings = self.publish(&observed, &live.value).await;
        let config = config_for_labels(&live, self.awaits_choice_since.is_none());
        let mut findings = (self.reported).update(&observed, config, &self.facts, Timestamp::now());
        // Saved before it is reported, so that whatever has been reported survives a crash.
        warnings.extend(self.store.save(self.reported.clone()).await);
        let has_gpus = observed.gpus != GpuPresence::Absent;
        if has_gpus {
            let refused = live.error.iter();
            warnings
                .extend(refused.map(|error| format!("the NVIDIA config is not in force: {error}")));
            let blocked_by = self.gate.blocked_by.iter().filter(|_| live.value.serves());
            warnings.extend(blocked_by.map(|reason| format!("no GPU is allocatable: {reason}")));
            warnings.extend(live.warnings);
        }
        findings.warnings.extend(warnings);
        (findings.warnings).extend_from_slice(&self.offer_warnings);
        send_if_changed(&self.findings, Some(findings));
        has_gpus
    }

    /// Brings the offer, the health and the list of GPUs up to date. Returns warnings.
    async fn publish(
        &mut self,
        observed: &ObservedGpus,
        config: &Arc<NvidiaConfig>,
    ) -> Vec<String> {
        let waits =
            (self.awaits_choice_since).is_some_and(|since| since.elapsed() < CHOICE_TIMEOUT);
        let is_decided = !waits && !observed.is_starting;
        let worker_mode = self.context.worker_mode;
        let offers = worker_mode != WorkerMode::Once
            && config.serves()
            && is_decided
            && self.gate.has_opened;
        let mut unhealthy = observed.unhealthy.clone();
        let (mut warnings, mut inputs) = (Vec::new(), None);
        if let GpuPresence::Found(inventory) = &observed.gpus {
            // A driver that is not ready may be half gone, and must be left alone.
            let blocked_by = self.gate.blocked_by.clone().filter(|_| offers);
            let prepares = offers && blocked_by.is_none();
            let scan = self.scan_host(inventory, config, prepares).await;
            (self.facts, self.not_ready, warnings) = (scan.facts, scan.not_ready, scan.warnings);
            let blocked =
                (inventory.gpus.iter()).filter_map(|gpu| Some((&gpu.uuid, blocked_by.as_ref()?)));
            for (id, reason) in blocked.chain(&self.not_ready) {
                unhealthy
                    .entry(id.clone())
                    .or_insert_with(|| reason.clone());
            }
            inputs = offers.then(|| OfferInputs {
                inventory: inventory.clone(),
                unhealthy: unhealthy.clone(),
                config: config.clone(),
                facts: self.facts.clone(),
            });
        }
        self.publisher.set_cordons(self.cordons(config));
        self.publish_offer(inputs);
        if !observed.is_starting {
            self.publisher.publish_health(unhealthy, Timestamp::now());
        }
        if is_decided {
            self.publisher.publish_list(&observed.listed());
        }
        warnings
    }

    /// With `None`, nothing is offered.
    fn publish_offer(&mut self, inputs: Option<OfferInputs>) {
        if inputs == self.offered {
            return;
        }
        let offered = inputs
            .as_ref()
            .map(|it| resources::offer(&it.inventory, &it.unhealthy, &it.config, &it.facts));
        let (resources, warnings) = offered
            .map(|it| (it.resources, it.warnings))
            .unwrap_or_default();
        self.publisher.publish_offer(resources);
        (self.offered, self.offer_warnings) = (inputs, warnings);
    }

    /// The cordons that take effect: none where another program hands out the GPUs.
    fn cordons(&self, config: &NvidiaConfig) -> CordonedGpus {
        if self.context.worker_mode == WorkerMode::Serve && !config.flags.labels_only {
            self.choices.borrow().cordons.clone()
        } else {
            CordonedGpus::new()
        }
    }

    async fn scan_host(
        &mut self,
        inventory: &Arc<Inventory>,
        config: &Arc<NvidiaConfig>,
        prepares: bool,
    ) -> HostScan {
        let (root, last) = (self.context.host_root.clone(), self.facts.clone());
        let (inventory, config, worker_mode) =
            (inventory.clone(), config.clone(), self.context.worker_mode);
        let scan = move || {
            let mut scan = HostScan::read(&root, &config, &last);
            match worker_mode {
                WorkerMode::Serve if prepares => scan.prepare(&root, &inventory, &config),
                WorkerMode::Shadow if prepares => scan.dry_run(&root, &inventory, &config),
                _ => {}
            }
            scan
        };
        let scan = self.task.run(scan).await;
        scan.unwrap_or_else(|error| {
            HostScan::failed(&error.to_string(), &self.facts, &self.not_ready)
        })
    }
}
