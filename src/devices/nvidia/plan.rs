//! Which devices go under which resource's name, and how many containers may hold each.

use std::collections::BTreeMap;

use super::{
    config::{
        IdStrategy, MigStrategy, NvidiaConfig, SharedDevices, SharedResource, SharingStrategy,
    },
    inventory::{Gpu, Inventory, Mig, MigDevice},
};
use crate::{
    devices::{health::UnhealthyReasons, holders::Routes},
    text::{escape, shorten},
};

pub const GPU: &str = "nvidia.com/gpu";
/// The most devices on a node, replicas included. The kubelet takes a list of at most 4 MiB, and a
/// replica takes up to 68 bytes of it.
const MAX_DEVICES: u32 = 61_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ResourcePlan<'a> {
    /// By name. None is empty, and no device is in two.
    pub resources: BTreeMap<String, Vec<GpuUnit<'a>>>,
    pub warnings: Vec<String>,
}

/// A GPU, or one of its MIG devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuUnit<'a> {
    pub gpu: &'a Gpu,
    pub mig: Option<&'a MigDevice>,
    /// `None` if it is not shared. Else it is shared by the config's strategy.
    pub replicas: Option<u32>,
}

/// A resource whose GPUs need an MPS control daemon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MpsResource<'a> {
    pub name: String,
    /// Each with its number of replicas. There is at least one.
    pub gpus: Vec<(&'a Gpu, u32)>,
}

impl<'a> GpuUnit<'a> {
    pub fn whole(gpu: &'a Gpu) -> Self {
        Self {
            gpu,
            mig: None,
            replicas: None,
        }
    }

    /// The MIG devices of `gpu`.
    pub fn parts(gpu: &'a Gpu) -> impl Iterator<Item = Self> {
        gpu.mig_devices().iter().map(move |mig| Self {
            mig: Some(mig),
            ..Self::whole(gpu)
        })
    }

    pub fn uuid(&self) -> &'a str {
        self.mig.map_or(&self.gpu.uuid, |mig| &mig.uuid)
    }

    /// As in `0`, or `0:1` for a MIG device.
    pub fn index(&self) -> String {
        match self.mig {
            Some(mig) => format!("{}:{}", self.gpu.index, mig.index),
            None => self.gpu.index.to_string(),
        }
    }

    /// What the container runtime and the CDI spec call it.
    pub fn runtime_id(&self, strategy: IdStrategy) -> String {
        match strategy {
            IdStrategy::Uuid => self.uuid().to_owned(),
            IdStrategy::Index => self.index(),
        }
    }

    /// A MIG device's profile, as resources and labels spell it: `1g.5gb`, `1c.3g.20gb`, or
    /// `1g.5gb.me` for `nvidia-smi`'s `1g.5gb+me`.
    pub fn profile(&self) -> Option<String> {
        let mig = self.mig?;
        let (compute, slices) = (mig.attributes.compute_slices, mig.attributes.gpu_slices);
        let bytes = u128::from(mig.attributes.memory_mib) << 20;
        // The size is rounded up to eighths of the GPU's memory, since the driver reserves a little
        // of each slice.
        let size = match self.gpu.memory_bytes.map(u128::from) {
            Some(all @ 1..) => ((8 * bytes).div_ceil(all) * all.div_ceil(1 << 30) + 4) / 8,
            _ => bytes.div_ceil(1 << 30),
        };
        let suffix = match mig.profile_constant {
            7 | 8 => ".me",
            10..=12 | 17 => ".gfx",
            13 | 14 => "-me",
            15 | 16 => ".me.all",
            _ => "",
        };
        Some(if compute == slices {
            format!("{slices}g.{size}gb{suffix}")
        } else {
            format!("{compute}c.{slices}g.{size}gb{suffix}")
        })
    }

    /// A MIG device shares its GPU's state, and a whole GPU that of each of its MIG devices.
    pub fn why_unhealthy<'b>(&self, unhealthy: &'b UnhealthyReasons) -> Option<&'b str> {
        let concerns = |id: &String| match self.mig {
            Some(mig) => [&mig.uuid, &self.gpu.uuid].contains(&id),
            None => self.gpu.has(id),
        };
        unhealthy
            .iter()
            .find(|(id, _)| concerns(id))
            .map(|(_, it)| it.reason.as_str())
    }

    fn is_called(&self, name: &str) -> bool {
        self.uuid().eq_ignore_ascii_case(name) || self.index() == name
    }
}

/// The GPUs that are for pods: all but the one that drives a DGX Station's screen.
pub fn usable(inventory: &Inventory) -> Vec<&Gpu> {
    let is_usable = |gpu: &&Gpu| !["DGX Display", "NVIDIA DGX Display"].contains(&&*gpu.name);
    inventory.gpus.iter().filter(is_usable).collect()
}

pub fn has_mig_on(gpu: &Gpu) -> bool {
    matches!(gpu.mig, Mig::Enabled(_))
}

/// What is to be offered, whatever its health.
pub fn plan<'a>(inventory: &'a Inventory, config: &NvidiaConfig) -> ResourcePlan<'a> {
    if !config.serves_plugin() {
        return ResourcePlan::default();
    }
    let mut plan = ResourcePlan::unshared(inventory, config.flags.mig_strategy);
    if let Some((strategy, replicated)) = config.sharing.in_force() {
        let mut shared = Vec::new();
        for share in &replicated.resources {
            for mut unit in plan.take(share) {
                unit.replicas = Some(share.replicas);
                match mps_problem(&unit).filter(|_| strategy == SharingStrategy::Mps) {
                    Some(problem) => plan.leave_out(&unit, &problem),
                    None => shared.push((replicated.resource_of(share), unit)),
                }
            }
        }
        for (name, unit) in shared {
            plan.add(&name, unit);
        }
    }
    plan.bounded()
}

pub fn mps_resources<'a>(inventory: &'a Inventory, config: &NvidiaConfig) -> Vec<MpsResource<'a>> {
    // GKE runs a daemon of its own.
    if config.gke || !config.sharing.is_mps() {
        return Vec::new();
    }
    let resources = plan(inventory, config).resources.into_iter();
    let resources = resources.map(|(name, units)| MpsResource {
        name,
        gpus: (units.iter().filter_map(|it| Some((it.gpu, it.replicas?)))).collect(),
    });
    resources.filter(|it| !it.gpus.is_empty()).collect()
}

/// As [`mps_resources`], for the GPUs as they are being handed out.
pub fn routed_mps_resources<'a>(inventory: &'a Inventory, routes: &Routes) -> Vec<MpsResource<'a>> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for gpu in &inventory.gpus {
        for route in routes
            .get(&gpu.uuid)
            .into_iter()
            .flatten()
            .filter(|it| it.has_daemon)
        {
            let shared = route.replicas.map(|replicas| (gpu, replicas));
            by_name
                .entry(route.resource.clone())
                .or_default()
                .extend(shared);
        }
    }
    by_name
        .into_iter()
        .map(|(name, gpus)| MpsResource { name, gpus })
        .collect()
}

impl<'a> ResourcePlan<'a> {
    pub fn unshared(inventory: &'a Inventory, strategy: MigStrategy) -> Self {
        let (mut plan, gpus) = (Self::default(), usable(inventory));
        if let Some(difference) = why_not_uniform(&gpus).filter(|_| strategy == MigStrategy::Single)
        {
            plan.warnings.push(format!(
                "no GPU is offered: the MIG strategy single needs the same MIG layout on all GPUs, but {difference}"
            ));
            return plan;
        }
        for gpu in gpus {
            if strategy == MigStrategy::None || !has_mig_on(gpu) {
                plan.add(GPU, GpuUnit::whole(gpu));
                continue;
            }
            if GpuUnit::parts(gpu).next().is_none() {
                plan.leave_out(&GpuUnit::whole(gpu), "it has MIG on, and no MIG devices");
            }
            for unit in GpuUnit::parts(gpu) {
                match (unit.mig.map(|mig| mig.attributes), unit.profile()) {
                    _ if strategy == MigStrategy::Single => plan.add(GPU, unit),
                    (Some(it), Some(profile)) if it.compute_slices == it.gpu_slices => {
                        plan.add(&format!("nvidia.com/mig-{profile}"), unit);
                    }
                    _ => plan.leave_out(
                        &unit,
                        "the MIG strategy mixed has no name for a part of a GPU instance",
                    ),
                }
            }
        }
        plan
    }

    /// Lowers the highest numbers of replicas until the devices fit the kubelet's list, and drops
    /// the empty resources.
    pub fn bounded(mut self) -> Self {
        let units = self.resources.values().flatten();
        let mut counts: Vec<_> = units.map(|it| it.replicas.unwrap_or(1)).collect();
        counts.sort_unstable();
        let (mut room, mut most) = (MAX_DEVICES, None);
        for (left, count) in (1..=u32::try_from(counts.len()).unwrap_or(0))
            .rev()
            .zip(counts)
        {
            if count > room / left {
                most = Some(room / left);
                break;
            }
            room -= count;
        }
        if let Some(most) = most {
            self.warnings.push(format!(
                "no device has more than {most} replicas, since the kubelet takes at most {MAX_DEVICES} in all"
            ));
            for unit in self.resources.values_mut().flatten() {
                unit.replicas = unit.replicas.map(|replicas| replicas.min(most));
            }
        }
        self.resources.retain(|_, units| !units.is_empty());
        self
    }

    fn add(&mut self, name: &str, unit: GpuUnit<'a>) {
        self.resources.entry(name.into()).or_default().push(unit);
    }

    fn leave_out(&mut self, unit: &GpuUnit, reason: &str) {
        let index = unit.index();
        (self.warnings).push(format!("GPU {index} is not offered: {reason}"));
    }

    /// Removes the devices that `share` selects. One config serves many kinds of node, so a name
    /// that this one lacks is no fault.
    fn take(&mut self, share: &SharedResource) -> Vec<GpuUnit<'a>> {
        let Some(units) = self.resources.get_mut(&share.name) else {
            return Vec::new();
        };
        let mut lacks = |what: String| {
            let (name, what) = (&share.name, escape(&shorten(&what, 200)));
            (self.warnings).push(format!(
                "sharing of {name}: there is no {what} left to share"
            ));
        };
        match &share.devices {
            SharedDevices::All => {
                if units.is_empty() {
                    lacks("device".into());
                }
                std::mem::take(units)
            }
            &SharedDevices::Count(count) => {
                if count > units.len() {
                    lacks(format!("set of {count} devices"));
                }
                units.drain(..count.min(units.len())).collect()
            }
            SharedDevices::List(names) => {
                let is_missing = |name: &&String| !units.iter().any(|it| it.is_called(name));
                let missing: Vec<_> = names.iter().filter(is_missing).cloned().collect();
                if !missing.is_empty() {
                    lacks(format!("device {}", missing.join(" or ")));
                }
                let is_listed = |unit: &mut GpuUnit| names.iter().any(|name| unit.is_called(name));
                units.extract_if(.., is_listed).collect()
            }
        }
    }
}

/// How the GPUs differ in their MIG layout, if they do.
fn why_not_uniform(gpus: &[&Gpu]) -> Option<String> {
    let with_mig = gpus.iter().find(|gpu| has_mig_on(gpu))?.index;
    if let Some(gpu) = gpus.iter().find(|gpu| GpuUnit::parts(gpu).next().is_none()) {
        return Some(if has_mig_on(gpu) {
            format!("GPU {} has no MIG devices", gpu.index)
        } else {
            format!("MIG is on for GPU {with_mig} and off for GPU {}", gpu.index)
        });
    }
    let attributes = |unit: &GpuUnit| unit.mig.map(|mig| mig.attributes);
    let mut units = gpus.iter().copied().flat_map(GpuUnit::parts);
    let first = units.next()?;
    let other = units.find(|unit| attributes(unit) != attributes(&first))?;
    let (first, other) = (first.index(), other.index());
    Some(format!("the MIG devices {first} and {other} differ"))
}

fn mps_problem(unit: &GpuUnit) -> Option<String> {
    if has_mig_on(unit.gpu) {
        return Some("MPS cannot share a GPU that has MIG on".into());
    }
    let is_old = unit.gpu.compute_capability.is_some_and(|it| it < (7, 5));
    let most = if is_old { 16 } else { 48 };
    (unit.replicas? > most).then(|| format!("MPS takes at most {most} replicas of it"))
}
