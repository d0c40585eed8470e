//! Keeps the offers to the kubelet and through DRA in step with the GPUs, the config and the pods that
//! hold them.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use tokio::time::Instant;

use crate::{
    api::v1::GpuOwner,
    devices::{
        cordons::{CordonedGpus, GpuResources},
        dra::{ClaimHolders, DeviceState, DraMetrics, DraOffer, Driver, DriverMode},
        health::UnhealthyReasons,
        holders::{AssignmentFeed, GpuOwners, Holder, Route, Routes, RoutesFile, Usage},
        nvidia::{
            NAME,
            config::NvidiaConfig,
            dra::{self, NvidiaClaimConfigs},
            facts::HostFacts,
            inventory::Inventory,
            plan::GpuUnit,
            resources,
        },
        provider::{ProviderContext, WorkerMode},
        publisher::Ownership,
    },
    files::state::StateFile,
};

/// All that the resources are made from.
#[derive(PartialEq)]
pub struct OfferInputs {
    pub inventory: Arc<Inventory>,
    pub unhealthy: UnhealthyReasons,
    pub config: Arc<NvidiaConfig>,
    pub facts: HostFacts,
}

pub struct OfferTracker {
    pub assignments: AssignmentFeed,
    pub owners: GpuOwners,
    pub dra: Driver,
    host_root: PathBuf,
    is_shadow: bool,
    store: StateFile<Routes>,
    /// What the last offer was made from.
    last: Option<OfferInputs>,
    have_owners_changed: bool,
    /// Why devices are missing from the offer.
    pub warnings: Vec<String>,
}

impl OfferTracker {
    pub async fn open(context: &ProviderContext, metrics: DraMetrics) -> Self {
        let (store, routes) = RoutesFile::new(&context.state_dir, NAME).open().await;
        Self {
            assignments: context.assignments.clone(),
            owners: GpuOwners::new(routes),
            dra: Driver::new(dra::DRIVER, NAME, context.clone(), metrics),
            host_root: context.host_root.clone(),
            is_shadow: context.worker_mode == WorkerMode::Shadow,
            store,
            last: None,
            have_owners_changed: false,
            warnings: Vec::new(),
        }
    }

    /// Waits for news of the holders, or from the DRA driver. Cancel-safe.
    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.assignments.changed() => {}
            () = self.dra.changed() => {}
        }
    }

    pub fn dra_mode(&self, is_on: bool) -> DriverMode {
        match (
            is_on,
            self.owners.routes().values().flatten().any(|it| it.is_dra),
        ) {
            (true, _) => DriverMode::On,
            (false, true) if !self.is_shadow => DriverMode::Leaving,
            (false, _) => DriverMode::Off,
        }
    }

    /// What claims hold. Without an inventory, the kubelet's list of them cannot be understood.
    pub async fn claim_holders(
        &mut self,
        is_on: bool,
        inventory: Option<&Inventory>,
    ) -> ClaimHolders {
        let newest = self.assignments.newest().filter(|_| inventory.is_some());
        let listed = newest.as_ref().and_then(|it| it.claims.as_deref());
        let is_on = self.dra_mode(is_on) != DriverMode::Off;
        self.dra
            .holders(is_on, listed, |device| dra::identify(inventory?, device))
            .await
    }

    /// The pods that are known to hold these GPUs, in either way.
    pub fn holders(&self, inventory: &Inventory, claims: &ClaimHolders) -> Vec<Holder> {
        let newest = self.assignments.newest();
        let assignments = newest.as_ref().and_then(|it| it.devices.as_deref().ok());
        let mut holders = resources::holders(inventory, assignments.unwrap_or_default());
        holders.extend_from_slice(&claims.holders);
        holders
    }

    pub fn ownership(&self) -> BTreeMap<String, Ownership> {
        let ownership = |(gpu, routes): (String, Vec<Route>)| {
            let owner = match routes.first() {
                Some(route) if route.is_dra => GpuOwner::Dra,
                Some(_) => GpuOwner::Plugin,
                None => GpuOwner::None,
            };
            let is_draining = self.owners.wait_of(&gpu).is_some();
            (gpu, Ownership { owner, is_draining })
        };
        self.owners.routes().into_iter().map(ownership).collect()
    }

    /// Moves each GPU that is free to the `wanted` routes, and saves that before it is offered.
    /// `is_chosen` is whether they come from the right config. Returns warnings.
    pub async fn update_owners(
        &mut self,
        inventory: &Inventory,
        wanted: &Routes,
        claims: &ClaimHolders,
        is_chosen: bool,
    ) -> Vec<String> {
        let Some(assignments) = self.assignments.newest() else {
            return Vec::new();
        };
        let doubt = (assignments.devices.as_ref().err())
            .or(claims.doubt.as_ref())
            .map(String::as_str);
        let (holders, published) = (self.holders(inventory, claims), self.dra.published());
        let usage = Usage {
            holders: &holders,
            doubt,
            is_config_known: is_chosen,
            read_at: assignments.read_at,
            published: published.as_ref(),
        };
        self.have_owners_changed |= self.owners.update(wanted, usage);

        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for gpu in &inventory.gpus {
            if let Some(wait) = self.owners.wait_of(&gpu.uuid) {
                by_cause
                    .entry(wait.to_string())
                    .or_default()
                    .push(gpu.index.to_string());
            }
        }
        let waits = by_cause.into_iter().map(|(cause, gpus)| {
            format!(
                "a change in how GPU {} is offered waits {cause}",
                gpus.join(", ")
            )
        });
        waits
            .chain(self.store.save(self.owners.routes()).await)
            .collect()
    }

    /// The devices that DRA owns. `checked_at` is when the look at the host began.
    pub fn dra_offer(
        &self,
        inputs: &OfferInputs,
        cordons: &CordonedGpus,
        claims: &ClaimHolders,
        checked_at: Instant,
    ) -> DraOffer {
        let routes = if self.is_shadow {
            dra::routes(&inputs.inventory)
        } else {
            self.owners.routes()
        };
        let holders = self.holders(&inputs.inventory, claims);
        let plugin_pod = |gpu: &String| {
            let mut of_gpu = holders
                .iter()
                .filter(|it| it.gpu == *gpu)
                .map(|it| &it.assignment);
            Some(of_gpu.find(|it| it.resource != dra::DRIVER)?.pod.clone())
        };
        let state_of = |unit: &GpuUnit| {
            let gpu = &unit.gpu.uuid;
            let is_owned = routes
                .get(gpu)?
                .contains(&Route::dra(dra::DRIVER, unit.uuid()));
            is_owned.then(|| match unit.why_unhealthy(&inputs.unhealthy) {
                Some(reason) => DeviceState::Unhealthy(reason.into()),
                None if let Some(pod) = plugin_pod(gpu) => DeviceState::HeldByPlugin(pod),
                None if cordons.contains(gpu) => DeviceState::Cordoned,
                None if self.owners.wait_of(gpu).is_some() => DeviceState::Leaving,
                None => DeviceState::Offered,
            })
        };
        DraOffer {
            checked_at,
            devices: dra::devices(&inputs.inventory, &claims.bound_names, state_of),
            configs: Arc::new(NvidiaClaimConfigs {
                host_root: self.host_root.clone(),
                config: inputs.config.clone(),
            }),
        }
    }

    /// The new offer to the kubelet, if it may differ from the last. With no `inputs`, nothing is offered.
    pub fn next_offer(&mut self, inputs: Option<OfferInputs>) -> Option<GpuResources> {
        if !std::mem::take(&mut self.have_owners_changed) && inputs == self.last {
            return None;
        }
        let offered = (inputs.as_ref())
            .map(|it| resources::offer(&it.inventory, &it.unhealthy, &it.config, &it.facts));
        let (resources, warnings) = offered
            .map(|it| (self.owners.restrict(it.resources), it.warnings))
            .unwrap_or_default();
        (self.last, self.warnings) = (inputs, warnings);
        Some(resources)
    }
}
