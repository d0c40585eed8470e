//! Joins the GPU monitor, the config and the host's files, and tells the kubelet and the master.

#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    Options,
    choice::{self, Choice, Cordons},
    config::{self, Config},
    facts::HostFacts,
    inventory::{Ailments, Inventory},
    monitor,
    news::{Reported, applicable},
    observed::{Gpus, Observed},
    operator::{self, Gate},
    outlets::{Basis, Outlets},
    visit::Visit,
};
use crate::{
    api::v1::NodeSettings,
    files::config::Live,
    worker::{
        changes::{Note, send_if_changed},
        discovery::Findings,
        errand::Errand,
        plugins::resource::{Offer, Resources},
        saved_config::{self, ConfigStore},
        store::Store,
    },
};

/// How often the host's files are read, and the CDI specs checked.
const HOST_INTERVAL: Duration = Duration::from_secs(5);
/// How long a worker that has never heard which config applies waits for the master, before it
/// offers the GPUs by the default one.
const CHOICE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Setup {
    pub options: Options,
    pub host_root: PathBuf,
    pub state_dir: PathBuf,
    pub relayed: watch::Receiver<Option<NodeSettings>>,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Serve,
    /// The offer is made and goes nowhere, and nothing is written for containers.
    Shadow,
    /// There are only labels, for one report.
    Once,
}

pub struct Outputs {
    pub findings: watch::Receiver<Option<Findings>>,
    pub offer: Offer,
    pub health: Note,
    pub list: Note,
    /// 1 while the config is bad.
    pub config_error: Gauge,
    /// The labels are unknown until the master says which config applies.
    pub awaits_choice: bool,
}

/// With the plugin off: no GPU, and no news ever.
impl Default for Outputs {
    fn default() -> Self {
        Self {
            findings: watch::channel(Some(Findings::default())).1,
            offer: watch::channel(Resources::new()).1,
            health: watch::channel(None).1,
            list: watch::channel(None).1,
            config_error: Gauge::default(),
            awaits_choice: false,
        }
    }
}

/// Runs until the findings have no receiver. Only a bad config is an error.
pub async fn start(setup: Setup) -> Result<Outputs, config::Error> {
    let choices = choice::follow(&setup.state_dir, setup.relayed.clone()).await;
    let choice = choices.borrow().clone();
    let flags = &setup.options.config;
    let (config_store, stored) = saved_config::open(&setup.state_dir, config::SAVED_NAME).await;
    let first = config::load_or_last_good(flags, choice.name(), stored.as_ref())?;
    let settings = watch::Sender::new(setup.options.settings(&setup.host_root, &first.value));
    let name = watch::Sender::new(choice.name().map(str::to_owned));
    let (store, reported) =
        Store::<Reported>::open(setup.state_dir.join("nvidia/labels.json")).await;
    let (root, state_dir) = (setup.host_root.clone(), setup.state_dir.clone());
    let service = Service {
        observed: monitor::follow(root, state_dir, settings.subscribe()),
        settings,
        config: config::follow(flags.clone(), first, name.subscribe()),
        config_store,
        unchosen: (flags.folder().is_some() && !choice.is_known()).then(Instant::now),
        name,
        choices,
        facts: reported.facts.clone(),
        unready: Ailments::new(),
        reported,
        store,
        errand: Errand::default(),
        gate: Gate::new((flags.gpu_operator).then(|| operator::follow(setup.host_root.clone()))),
        outlets: Outlets::default(),
        findings: watch::Sender::default(),
        config_error: Gauge::default(),
        setup,
    };
    let outputs = Outputs {
        findings: service.findings.subscribe(),
        offer: service.outlets.offer.subscribe(),
        health: service.outlets.health.subscribe(),
        list: service.outlets.list.subscribe(),
        config_error: service.config_error.clone(),
        awaits_choice: service.unchosen.is_some(),
    };
    tokio::spawn(service.run());
    Ok(outputs)
}

struct Service {
    setup: Setup,
    observed: watch::Receiver<Option<Arc<Observed>>>,
    settings: watch::Sender<monitor::Settings>,
    config: watch::Receiver<Live<Config>>,
    config_store: ConfigStore,
    choices: watch::Receiver<Choice>,
    name: watch::Sender<Option<String>>,
    /// Since when it has waited to hear which named config applies.
    unchosen: Option<Instant>,
    facts: HostFacts,
    unready: Ailments,
    reported: Reported,
    store: Store<Reported>,
    errand: Errand<Visit>,
    gate: Gate,
    outlets: Outlets,
    findings: watch::Sender<Option<Findings>>,
    config_error: Gauge,
}

impl Service {
    async fn run(mut self) {
        loop {
            let has_gpus = self.step().await;
            let now = Instant::now();
            let patience = self.unchosen.map(|since| since + CHOICE_PATIENCE);
            let due = patience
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
        send_if_changed(&self.name, choice.name().map(str::to_owned));
        // The follower would go on giving the default config for a moment, and labels would blink.
        let flags = &self.setup.options.config;
        if self.unchosen.take().is_none() {
            return;
        }
        // The default config only filled the wait, so it does not stand in for another that is bad.
        let in_force = self.config.borrow().last_good.clone();
        let earlier = in_force.filter(|it| flags.picks(choice.name(), it));
        if let Ok(first) = config::load_or_last_good(flags, choice.name(), earlier.as_ref()) {
            self.config = config::follow(flags.clone(), first, self.name.subscribe());
        }
    }

    /// The config, with the roots that the GPU Operator has named.
    fn config(&mut self) -> Live<Config> {
        let mut live = self.config.borrow_and_update().clone();
        self.config_error.set(live.error.is_some().into());
        self.gate.look();
        if let Some(roots) = &self.gate.roots {
            live.value = Arc::new(live.value.with_roots(roots));
        }
        live
    }

    /// Returns whether there may be GPUs, without which there is no need to look again.
    async fn step(&mut self) -> bool {
        let mut live = self.config();
        (live.warnings).extend(self.config_store.save(live.last_good.clone()).await);
        let settings = (self.setup.options).settings(&self.setup.host_root, &live.value);
        send_if_changed(&self.settings, settings);
        let Some(observed) = self.observed.borrow_and_update().clone() else {
            return false;
        };
        if observed.is_starting && self.setup.role == Role::Once {
            // There will be only one report, so it waits for NVML.
            return false;
        }

        let mut warnings = self.publish(&observed, &live.value).await;
        let config = applicable(&live, self.unchosen.is_none());
        let mut findings = (self.reported).update(&observed, config, &self.facts, Timestamp::now());
        // Saved before it is told, so that whatever has been reported outlives a crash.
        warnings.extend(self.store.save(self.reported.clone()).await);
        let has_gpus = observed.gpus != Gpus::Absent;
        if has_gpus {
            let refused = live.error.iter();
            warnings
                .extend(refused.map(|error| format!("the NVIDIA config is not in force: {error}")));
            let obstacle = self.gate.obstacle.iter().filter(|_| live.value.serves());
            warnings.extend(obstacle.map(|reason| format!("no GPU is allocatable: {reason}")));
            warnings.extend(live.warnings);
        }
        findings.warnings.extend(warnings);
        (findings.warnings).extend_from_slice(&self.outlets.warnings);
        send_if_changed(&self.findings, Some(findings));
        has_gpus
    }

    /// Brings the offer, the health and the list of GPUs up to date. Returns warnings.
    async fn publish(&mut self, observed: &Observed, config: &Arc<Config>) -> Vec<String> {
        let waits = (self.unchosen).is_some_and(|since| since.elapsed() < CHOICE_PATIENCE);
        let is_decided = !waits && !observed.is_starting;
        let role = self.setup.role;
        let offers = role != Role::Once && config.serves() && is_decided && self.gate.has_opened;
        let mut ailments = observed.ailments.clone();
        let (mut warnings, mut basis) = (Vec::new(), None);
        if let Gpus::Found(inventory) = &observed.gpus {
            // A driver that is not ready may be half gone, and must be left alone.
            let obstacle = self.gate.obstacle.clone().filter(|_| offers);
            let prepares = offers && obstacle.is_none();
            let visit = self.visit(inventory, config, prepares).await;
            (self.facts, self.unready, warnings) = (visit.facts, visit.unready, visit.warnings);
            let held =
                (inventory.gpus.iter()).filter_map(|gpu| Some((&gpu.uuid, obstacle.as_ref()?)));
            for (id, reason) in held.chain(&self.unready) {
                ailments.entry(id.clone()).or_insert_with(|| reason.clone());
            }
            basis = offers.then(|| Basis {
                inventory: inventory.clone(),
                ailments: ailments.clone(),
                cordons: self.cordons(config),
                config: config.clone(),
                facts: self.facts.clone(),
            });
        }
        self.outlets.publish_offer(basis);
        if !observed.is_starting {
            self.outlets.publish_health(ailments, Timestamp::now());
        }
        if is_decided {
            self.outlets.publish_list(observed, self.cordons(config));
        }
        warnings
    }

    /// Those that take effect: none where another program hands out the GPUs.
    fn cordons(&self, config: &Config) -> Cordons {
        if self.setup.role == Role::Serve && !config.flags.labels_only {
            self.choices.borrow().cordons.clone()
        } else {
            Cordons::new()
        }
    }

    async fn visit(
        &mut self,
        inventory: &Arc<Inventory>,
        config: &Arc<Config>,
        prepares: bool,
    ) -> Visit {
        let (root, last) = (self.setup.host_root.clone(), self.facts.clone());
        let (inventory, config, role) = (inventory.clone(), config.clone(), self.setup.role);
        let visit = move || {
            let mut visit = Visit::read(&root, &config, &last);
            match role {
                Role::Serve if prepares => visit.prepare(&root, &inventory, &config),
                Role::Shadow if prepares => visit.rehearse(&root, &inventory, &config),
                _ => {}
            }
            visit
        };
        let visit = self.errand.run(visit).await;
        visit.unwrap_or_else(|error| Visit::failed(&error.to_string(), &self.facts, &self.unready))
    }
}
