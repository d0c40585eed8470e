//! Keeps the offer to the kubelet in step with the GPUs, the config and the pods that hold them.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use crate::devices::{
    cordons::GpuResources,
    health::UnhealthyReasons,
    holders::{AssignmentFeed, GpuOwners, Holder, Routes, RoutesFile},
    nvidia::{NAME, config::NvidiaConfig, facts::HostFacts, inventory::Inventory, resources},
};
use crate::files::state::StateFile;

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
    store: StateFile<Routes>,
    /// What the last offer was made from.
    last: Option<OfferInputs>,
    have_owners_changed: bool,
    /// Why devices are missing from the offer.
    pub warnings: Vec<String>,
}

impl OfferTracker {
    pub async fn open(state_dir: &Path, assignments: AssignmentFeed) -> Self {
        let (store, routes) = RoutesFile::new(state_dir, NAME).open().await;
        Self {
            assignments,
            owners: GpuOwners::new(routes),
            store,
            last: None,
            have_owners_changed: false,
            warnings: Vec::new(),
        }
    }

    /// The pods that are known to hold these GPUs.
    pub fn holders(&self, inventory: &Inventory) -> Vec<Holder> {
        let newest = self.assignments.newest();
        let assignments = newest.as_ref().and_then(|it| it.devices.as_deref().ok());
        resources::holders(inventory, assignments.unwrap_or_default())
    }

    /// Moves each GPU that is free to the way in which `config` hands it out, and saves that before
    /// it is offered. Returns warnings.
    pub async fn update_owners(
        &mut self,
        inventory: &Inventory,
        config: &NvidiaConfig,
        facts: &HostFacts,
    ) -> Vec<String> {
        let Some(assignments) = self.assignments.newest() else {
            return Vec::new();
        };
        let (wanted, holders) = (
            resources::routes(inventory, config, facts),
            self.holders(inventory),
        );
        let holders = assignments.devices.as_ref().map(|_| holders.as_slice());
        self.have_owners_changed |= self.owners.update(
            &wanted,
            holders.map_err(String::as_str),
            assignments.read_at,
        );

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

    /// The new offer, if it may differ from the last. With no `inputs`, nothing is offered.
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
