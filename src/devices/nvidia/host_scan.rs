//! All that is read from the host, or written there, for the GPUs that NVML has found.

use std::{collections::BTreeMap, path::Path};

use super::{
    cdi::{self, CdiError, SpecGaps, SpecInputs},
    config::NvidiaConfig,
    facts::HostFacts,
    inventory::Inventory,
    mps,
    plan::mps_resources,
};
use crate::devices::provider::WorkerMode;

/// Why a container could not use a GPU or a MIG device, whatever NVML says of it, by its UUID.
pub type NotReady = BTreeMap<String, String>;

#[derive(Default)]
pub struct HostScan {
    pub facts: HostFacts,
    pub not_ready: NotReady,
    pub warnings: Vec<String>,
}

impl HostScan {
    /// Blocks. What cannot be read is taken from `last`.
    pub fn read(host_root: &Path, config: &NvidiaConfig, last: &HostFacts) -> Self {
        Self {
            facts: HostFacts::read(host_root, config).or_last(last),
            ..Self::default()
        }
    }

    /// The result of a scan that failed: the values of the last one, and a warning.
    pub fn failed(cause: &str, last: &HostFacts, not_ready: &NotReady) -> Self {
        let facts = HostFacts {
            failures: vec![format!("cannot read what the host has for GPUs: {cause}")],
            ..last.clone()
        };
        Self {
            facts,
            not_ready: not_ready.clone(),
            warnings: Vec::new(),
        }
    }

    /// Blocks. Writes the CDI specs, and looks for the MPS daemons. A shadow writes nothing, and
    /// expects no MPS daemon of ours.
    pub fn prepare(
        &mut self,
        host_root: &Path,
        inventory: &Inventory,
        config: &NvidiaConfig,
        needs_claim_spec: bool,
        mode: WorkerMode,
    ) {
        let inputs = SpecInputs {
            host_root,
            inventory,
            config,
            facts: &self.facts,
            needs_claim_spec,
        };
        if mode != WorkerMode::Serve {
            return self.record_cdi_result(cdi::dry_run(inputs), inventory);
        }
        self.record_cdi_result(cdi::write(inputs), inventory);
        for resource in mps_resources(inventory, config) {
            if let Some(reason) = mps::why_not_ready(host_root, config, &resource.name) {
                let gpus = resource.gpus.iter();
                (self.not_ready).extend(gpus.map(|(gpu, _)| (gpu.uuid.clone(), reason.clone())));
            }
        }
    }

    fn record_cdi_result(&mut self, specs: Result<SpecGaps, CdiError>, inventory: &Inventory) {
        match specs {
            Ok(gaps) => (self.not_ready, self.warnings) = (gaps.unusable, gaps.warnings),
            Err(error) => {
                let gpus = inventory.gpus.iter();
                (self.not_ready).extend(gpus.map(|gpu| (gpu.uuid.clone(), error.to_string())));
            }
        }
    }
}
