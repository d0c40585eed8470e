//! The Container Device Interface specs, which tell a runtime what a GPU's container needs.

mod compose;
mod driver;
mod nodes;

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
};

pub use self::driver::{NVML_LIBRARY, find_nvml};
use self::{
    compose::SpecBuilder,
    driver::{DriverFiles, stem},
    nodes::{DriverNodes, ExtraFiles},
};
use super::{
    config::{IdStrategy, NvidiaConfig},
    facts::HostFacts,
    inventory::Inventory,
};
use crate::{
    devices::cdi::{CdiSpec, WriteError},
    files::root::Root,
    text::escape,
};

/// The same as in the specs of NVIDIA's plugin, so that the names in running pods stay valid.
pub const VENDOR: &str = "k8s.device-plugin.nvidia.com";
/// Of the spec for DRA's claims, which names devices by UUID whatever the config says.
pub const CLAIM_VENDOR: &str = "dra.nodemark.io";

#[derive(Debug, thiserror::Error)]
pub enum CdiError {
    #[error(
        "cannot make the CDI spec: the libraries of driver {} are not in {root:?}; set nvidiaDriverRoot to where the host has them",
        escape(.version)
    )]
    NoDriver { version: String, root: PathBuf },
    #[error(transparent)]
    Write(#[from] WriteError),
}

/// What the specs lack.
#[derive(Debug, Default)]
pub struct SpecGaps {
    /// Why a container could not use a GPU or a MIG device, by its UUID.
    pub unusable: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

/// All that the specs are made from.
#[derive(Clone, Copy)]
pub struct SpecInputs<'a> {
    pub host_root: &'a Path,
    pub inventory: &'a Inventory,
    pub config: &'a NvidiaConfig,
    pub facts: &'a HostFacts,
    /// DRA is on, or still owns a GPU.
    pub needs_claim_spec: bool,
}

/// Brings the specs up to date, if any are needed. It blocks. After an error, the last good specs are
/// still there.
pub fn write(inputs: SpecInputs) -> Result<SpecGaps, CdiError> {
    write_with(inputs, &disabled_hooks())
}

/// As [`write()`], but it writes nothing.
pub fn dry_run(inputs: SpecInputs) -> Result<SpecGaps, CdiError> {
    Ok(specs(inputs, &disabled_hooks())?.1)
}

/// The paths at which this process finds the driver's `nvidia-smi`, and NVML's library. It blocks.
pub fn find_smi(host_root: &Path, config: &NvidiaConfig) -> Option<(PathBuf, PathBuf)> {
    let root = driver_root(&Root(host_root.to_owned()), config);
    Some((
        driver::find_program(&root, "nvidia-smi")?,
        find_nvml(&root)?,
    ))
}

fn disabled_hooks() -> String {
    env::var("CDI_DISABLE_HOOKS").unwrap_or_default()
}

fn write_with(inputs: SpecInputs, disabled_hooks: &str) -> Result<SpecGaps, CdiError> {
    let (specs, gaps) = specs(inputs, disabled_hooks)?;
    for spec in specs {
        spec.write(&Root(inputs.host_root.to_owned()))?;
    }
    Ok(gaps)
}

fn specs(inputs: SpecInputs, disabled_hooks: &str) -> Result<(Vec<CdiSpec>, SpecGaps), CdiError> {
    let SpecInputs {
        inventory,
        config,
        facts,
        needs_claim_spec,
        ..
    } = inputs;
    let (host, mut warnings) = (&Root(inputs.host_root.to_owned()), Vec::new());
    if !(config.uses_cdi() || needs_claim_spec) || inventory.gpus.is_empty() {
        return Ok((Vec::new(), SpecGaps::default()));
    }
    let (driver_root, version) = (driver_root(host, config), &inventory.driver_version);
    let driver =
        DriverFiles::find(&driver_root, host, version).ok_or_else(|| CdiError::NoDriver {
            version: version.clone(),
            root: driver_root.0.clone(),
        })?;
    let is_with_driver =
        config.dev_root() == config.driver_root() && driver_root.has("/dev/nvidiactl");
    let dev = if is_with_driver {
        driver_root.clone()
    } else {
        Root(host.locate(config.dev_root()))
    };
    let nodes = DriverNodes::find(&dev, host, inventory);
    if driver
        .libraries
        .iter()
        .all(|it| stem(&it.name) != "libcuda")
    {
        warnings.push("CUDA will not run through CDI: the driver has no libcuda".into());
    }
    let unusable = nodes.unusable(&dev, inventory);

    let hook = &config.flags.plugin.nvidia_ctk_path;
    let disabled_hooks: Vec<_> = disabled_hooks.split(',').map(str::trim).collect();
    let wants_hook = !disabled_hooks.contains(&"all");
    let has_hook = wants_hook && hook.starts_with('/') && host.locate(hook).is_file();
    if wants_hook && !has_hook {
        warnings.push(format!(
            "the host has no {hook:?}, so CDI mounts the driver without NVIDIA's hooks; set nvidiaCTKPath, or CDI_DISABLE_HOOKS=all if that is meant"
        ));
    }
    let builder = SpecBuilder {
        config,
        has_hook,
        disabled_hooks,
    };
    let mut gpus = |naming| builder.gpus(naming, inventory, &driver, &nodes, &mut warnings);
    let mut specs = Vec::new();
    if needs_claim_spec {
        specs.extend(gpus((CLAIM_VENDOR, IdStrategy::Uuid)));
    }
    if !config.uses_cdi() {
        return Ok((specs, SpecGaps { unusable, warnings }));
    }
    specs.extend(gpus((VENDOR, config.flags.plugin.device_id_strategy)));
    for kind in facts.extras(config).enabled() {
        let class = kind.cdi_class();
        let extra = ExtraFiles::find(kind, &dev, &driver_root);
        if extra.nodes.is_empty() {
            warnings.push(format!(
                "{class} is enabled, but the host has no device nodes for it"
            ));
        }
        specs.push(builder.extra(&extra));
    }
    specs.extend(config.imex.is_wanted().then(|| builder.imex()));
    Ok((specs, SpecGaps { unusable, warnings }))
}

/// Where this process finds the driver: in a mount of its own if that holds one, else on the host.
/// NVML is looked for in the same order, so that a spec names the driver that answered.
fn driver_root(host: &Root, config: &NvidiaConfig) -> Root {
    let mounted = Root(PathBuf::from(&config.flags.plugin.container_driver_root));
    if mounted.0.is_dir() && DriverFiles::is_in(&mounted) {
        mounted
    } else {
        Root(host.locate(config.driver_root()))
    }
}
