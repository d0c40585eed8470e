//! Joins the GPU monitor, the config and the host's files, and tells the kubelet and the master.

mod config;
mod offer;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::{
    config::{ConfigSelector, SelectedConfig},
    offer::{OfferInputs, OfferTracker},
};
use super::{
    NAME,
    config::{Error as ConfigError, NvidiaConfig},
    facts::HostFacts,
    flags::{NvidiaFlags, SavedSource},
    host_scan::{HostScan, NotReady},
    inventory::Inventory,
    metrics::NvidiaMetrics,
    monitor::{self, MonitorSettings},
    observed::{GpuPresence, ObservedGpus},
    operator::{self, OperatorGate},
    report::{MPS_CAPABLE, ReportedLabels, config_for_labels},
    resources,
};
use crate::{
    api::v1::{DraState, GpuList, HeldConfig},
    devices::{
        admin_choices::ChoicesFile,
        cordons::CordonedGpus,
        dra::DriverMode,
        health::{Unhealthy, UnhealthyReasons},
        provider::{DeviceFindings, ProviderContext, ProviderOutputs, WorkerMode},
        publisher::Publisher,
    },
    files::{blocking::BlockingTask, channel::send_if_changed, state::StateFile},
};

/// How often the host's files are read, and the CDI specs checked.
const HOST_INTERVAL: Duration = Duration::from_secs(5);

/// Runs until the findings have no receiver, or the monitor fails. Only a bad config is an error.
pub async fn start(
    flags: NvidiaFlags,
    context: ProviderContext,
    metrics: NvidiaMetrics,
) -> Result<ProviderOutputs, ConfigError> {
    let (root, state_dir) = (context.host_root.clone(), context.state_dir.clone());
    let choices = ChoicesFile::new(&state_dir, NAME)
        .follow_master(context.node_settings.clone())
        .await;
    let config = ConfigSelector::start(flags.config.clone(), &state_dir, choices).await?;
    let settings = watch::Sender::new(MonitorSettings {
        is_released: context.release.borrow().is_some(),
        ..flags.settings(&root, &config.newest())
    });
    let (store, reported) =
        StateFile::<ReportedLabels>::open(state_dir.join("nvidia/labels.json")).await;
    let service = GpuService {
        source_store: SavedSource::open(&state_dir).await.0,
        offer: OfferTracker::open(&context, metrics.dra.clone()).await,
        gate: OperatorGate::new(
            (flags.config.gpu_operator).then(|| operator::follow(root.clone())),
        ),
        observed: monitor::follow(root, state_dir, settings.subscribe(), metrics.xids.clone()),
        settings,
        config,
        facts: reported.facts.clone(),
        not_ready: NotReady::new(),
        reported,
        store,
        task: BlockingTask::default(),
        publisher: Publisher::default(),
        findings: watch::Sender::default(),
        metrics,
        flags,
        context,
    };
    let outputs = ProviderOutputs {
        findings: Some(service.findings.subscribe()),
        awaits_settings: !service.config.is_chosen(),
        ..service.publisher.outputs()
    };
    tokio::spawn(service.run());
    Ok(outputs)
}

struct GpuService {
    flags: NvidiaFlags,
    context: ProviderContext,
    observed: watch::Receiver<Option<Arc<ObservedGpus>>>,
    settings: watch::Sender<MonitorSettings>,
    source_store: StateFile<Option<SavedSource>>,
    config: ConfigSelector,
    facts: HostFacts,
    not_ready: NotReady,
    reported: ReportedLabels,
    store: StateFile<ReportedLabels>,
    task: BlockingTask<HostScan>,
    gate: OperatorGate,
    offer: OfferTracker,
    publisher: Publisher,
    findings: watch::Sender<Option<DeviceFindings>>,
    metrics: NvidiaMetrics,
}

struct Offered {
    /// With the devices that the host is not ready for.
    unhealthy: UnhealthyReasons,
    dra: Option<DraState>,
    warnings: Vec<String>,
}

impl GpuService {
    async fn run(mut self) {
        loop {
            let has_gpus = self.step().await;
            let due = self
                .config
                .waits_until()
                .unwrap_or(Instant::now() + HOST_INTERVAL);
            tokio::select! {
                () = self.findings.closed() => return,
                result = self.observed.changed() => if result.is_err() {
                    return;
                },
                () = self.config.changed() => {}
                () = self.gate.changed() => {}
                () = self.offer.changed() => {}
                Ok(()) = self.context.release.changed() => {}
                () = sleep_until(due), if has_gpus => {}
            }
        }
    }

    /// The configs, with the roots that the GPU Operator has named.
    async fn select_config(&mut self) -> SelectedConfig {
        let mut config = self.config.select().await;
        self.metrics
            .config_error
            .set(config.newest.error.is_some().into());
        self.gate.refresh();
        if let Some(roots) = &self.gate.roots {
            for value in [&mut config.newest.value, &mut config.in_force] {
                *value = Arc::new(value.with_roots(roots));
            }
        }
        config
    }

    /// Returns whether there may be GPUs, without which there is no need to look again.
    async fn step(&mut self) -> bool {
        let config = self.select_config().await;
        let settings = MonitorSettings {
            is_released: self.context.release.borrow_and_update().is_some(),
            ..self
                .flags
                .settings(&self.context.host_root, &config.in_force)
        };
        let source = SavedSource {
            host_root: self.context.host_root.clone(),
            source: settings.nvml.clone(),
        };
        send_if_changed(&self.settings, settings);
        let Some(observed) = self.observed.borrow_and_update().clone() else {
            return false;
        };
        if observed.is_starting && self.context.worker_mode == WorkerMode::Once {
            // There will be only one report, so it waits for NVML.
            return false;
        }

        let mut warnings = self.publish(&observed, &config).await;
        let live = config.newest;
        let for_labels = config_for_labels(&live, self.config.is_chosen());
        let mut findings =
            (self.reported).update(&observed, for_labels, &self.facts, Timestamp::now());
        // The MPS pod selects nodes by this label, and must outlast the daemon's clients.
        if let Some(value) = findings
            .labels
            .get_mut(MPS_CAPABLE)
            .filter(|_| self.offer.owners.waits_for_daemon())
        {
            *value = true.to_string();
        }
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
        if observed.inventory().is_some() {
            warnings.extend(self.source_store.save(Some(source)).await);
        }
        findings.warnings.extend(warnings);
        (findings.warnings).extend_from_slice(&self.offer.warnings);
        send_if_changed(&self.findings, Some(findings));
        has_gpus
    }

    /// Brings the offer, the health and the list of GPUs up to date. Returns warnings.
    async fn publish(&mut self, observed: &ObservedGpus, selected: &SelectedConfig) -> Vec<String> {
        let (config, worker_mode) = (&selected.in_force, self.context.worker_mode);
        let has_holders = worker_mode == WorkerMode::Once
            || observed.inventory().is_none()
            || self.offer.assignments.request();
        let is_decided =
            self.config.waits_until().is_none() && !observed.is_starting && has_holders;
        let may_offer = worker_mode != WorkerMode::Once && is_decided && self.gate.has_opened;

        let Offered {
            unhealthy,
            dra,
            warnings,
        } = self.make_offers(observed, config, may_offer).await;
        let listed = observed.listed();
        if !observed.is_starting && has_holders {
            self.publisher
                .publish_health(unhealthy, &observed.monitoring, Timestamp::now());
            self.metrics
                .set_health(&listed, |gpu| self.publisher.why_unhealthy(gpu).is_none());
        }
        if is_decided {
            let until = self
                .context
                .release
                .borrow()
                .filter(|_| observed.is_released);
            let rest = GpuList {
                labels_only: config.flags.labels_only,
                held_config: self.held_config(observed, selected),
                released_until_unix_ms: until.map_or(0, Timestamp::as_millisecond),
                dra,
                ..GpuList::default()
            };
            self.publisher.publish_list(&listed, rest);
        }
        warnings
    }

    /// Looks at the host, moves the GPUs that are free to move, and offers them in both ways.
    async fn make_offers(
        &mut self,
        observed: &ObservedGpus,
        config: &Arc<NvidiaConfig>,
        may_offer: bool,
    ) -> Offered {
        let (began, worker_mode, inventory) = (
            Instant::now(),
            self.context.worker_mode,
            observed.inventory(),
        );
        let uses_dra = config.serves_dra()
            && observed.gpus != GpuPresence::Absent
            && worker_mode != WorkerMode::Once;
        let offers = may_offer && config.serves();
        // A driver that is not ready may be half gone, and must be left alone.
        let blocked_by = self.gate.blocked_by.clone().filter(|_| offers);
        let (mut unhealthy, mut warnings) = (observed.unhealthy.clone(), Vec::new());
        if let Some(inventory) = inventory {
            let needs_claim_spec = self.offer.dra_mode(uses_dra) != DriverMode::Off;
            let scan = self
                .scan_host(
                    inventory,
                    config,
                    needs_claim_spec,
                    offers && blocked_by.is_none(),
                )
                .await;
            (self.facts, self.not_ready, warnings) = (scan.facts, scan.not_ready, scan.warnings);
        }

        let claims = self
            .offer
            .claim_holders(uses_dra, inventory.map(|it| &**it))
            .await;
        if let Some(inventory) = inventory {
            if may_offer && worker_mode == WorkerMode::Serve && !config.pending {
                let (wanted, is_chosen) = (
                    resources::routes(inventory, config, &self.facts),
                    self.config.is_chosen(),
                );
                warnings.extend(
                    self.offer
                        .update_owners(inventory, &wanted, &claims, is_chosen)
                        .await,
                );
            }
            self.add_not_ready(&mut unhealthy, inventory, blocked_by.as_ref());
            self.publisher.set_holders(
                self.offer.holders(inventory, &claims),
                self.offer.ownership(),
            );
        }
        let inputs = inventory
            .filter(|_| may_offer)
            .map(|inventory| OfferInputs {
                inventory: inventory.clone(),
                unhealthy: unhealthy.clone(),
                config: config.clone(),
                facts: self.facts.clone(),
            });
        let (cordons, mode) = (self.cordons(config), self.offer.dra_mode(uses_dra));
        let for_claims = inputs
            .as_ref()
            .filter(|_| !config.pending)
            .map(|it| self.offer.dra_offer(it, &cordons, &claims, began));
        self.publisher.set_cordons(cordons);
        if let Some(resources) = self.offer.next_offer(inputs.filter(|_| offers)) {
            self.publisher.publish_offer(resources);
        }
        let (dra, problems) = self.offer.dra.update(mode, for_claims, claims).await;
        warnings.extend(problems);
        Offered {
            unhealthy,
            dra,
            warnings,
        }
    }

    /// Adds the devices that the host is not ready for. One that waits for its holders is left out,
    /// since the host cannot be ready for it before they are gone.
    fn add_not_ready(
        &self,
        unhealthy: &mut UnhealthyReasons,
        inventory: &Inventory,
        blocked_by: Option<&String>,
    ) {
        let blocked = (inventory.gpus.iter()).filter_map(|gpu| Some((&gpu.uuid, blocked_by?)));
        let not_ready = self
            .not_ready
            .iter()
            .filter(|(id, _)| self.offer.owners.wait_of(id).is_none());
        for (id, reason) in blocked.chain(not_ready) {
            unhealthy
                .entry(id.clone())
                .or_insert_with(|| Unhealthy::not_ready(reason));
        }
    }

    /// What would be offered under the config that a pause holds back, if it holds one.
    fn held_config(&self, observed: &ObservedGpus, config: &SelectedConfig) -> Option<HeldConfig> {
        let newest = Some(&config.newest.value).filter(|&it| *it != config.in_force)?;
        let mut resources = BTreeMap::new();
        for route in resources::routes(observed.inventory()?, newest, &self.facts)
            .into_values()
            .flatten()
        {
            *resources.entry(route.resource).or_default() += route.replicas.unwrap_or(1);
        }
        Some(HeldConfig { resources })
    }

    /// The cordons that take effect: none where another program hands out the GPUs.
    fn cordons(&self, config: &NvidiaConfig) -> CordonedGpus {
        if self.context.worker_mode == WorkerMode::Serve && !config.flags.labels_only {
            self.config.choices().cordons
        } else {
            CordonedGpus::new()
        }
    }

    async fn scan_host(
        &mut self,
        inventory: &Arc<Inventory>,
        config: &Arc<NvidiaConfig>,
        needs_claim_spec: bool,
        prepares: bool,
    ) -> HostScan {
        let (root, last) = (self.context.host_root.clone(), self.facts.clone());
        let (inventory, config, worker_mode) =
            (inventory.clone(), config.clone(), self.context.worker_mode);
        let scan = move || {
            let mut scan = HostScan::read(&root, &config, &last);
            if prepares {
                scan.prepare(&root, &inventory, &config, needs_claim_spec, worker_mode);
            }
            scan
        };
        let scan = self.task.run(scan).await;
        scan.unwrap_or_else(|error| {
            HostScan::failed(&error.to_string(), &self.facts, &self.not_ready)
        })
    }
}
