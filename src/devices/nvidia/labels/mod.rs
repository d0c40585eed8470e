//! GFD's labels, and the GPUs as a set that rules can match.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::{
    config::{MigStrategy, NvidiaConfig, SharingStrategy},
    facts::HostFacts,
    inventory::{Gpu, Inventory, Mig},
    plan::{GpuUnit, ResourcePlan, has_mig_on, plan, usable},
    vgpu::Vgpu,
};
use crate::{
    devices::health::{self, UnhealthyReasons},
    features::{Attributes, FeatureSet, names},
};

/// The longest value of a label.
const MAX_VALUE: usize = 63;
const VGA_CONTROLLER: u32 = 0x03_0000;
const THREE_D_CONTROLLER: u32 = 0x03_0200;

/// Every label of GFD's but `gfd.timestamp`, by its full name. A machine without GPUs has none.
pub fn labels(inventory: &Inventory, config: &NvidiaConfig, facts: &HostFacts) -> Attributes {
    let gpus = &usable(inventory);
    if gpus.is_empty() {
        return Attributes::new();
    }
    let follows_offer = config.serves_plugin() && !config.gke && config.sharing.has_extensions();
    let mut labels = GfdLabels {
        config,
        plans: follows_offer.then(|| {
            let unshared = ResourcePlan::unshared(inventory, config.flags.mig_strategy);
            (unshared, plan(inventory, config))
        }),
        all: Attributes::new(),
    };
    labels.versions(inventory);
    labels.machine(gpus, facts);
    // Whole GPUs override those with MIG on.
    labels.model(gpus, true);
    labels.model(gpus, false);
    match config.flags.mig_strategy {
        MigStrategy::None => {}
        MigStrategy::Single => labels.single(gpus),
        MigStrategy::Mixed => labels.mixed(gpus),
    }
    labels.all
}

/// Names a GPU whose clique is not that of most others, if there is one. There is then no label
/// `gpu.clique`.
pub fn clique_conflict(inventory: &Inventory) -> Option<String> {
    let gpus = usable(inventory);
    let members = gpus
        .iter()
        .filter_map(|gpu| Some((gpu, gpu.clique.as_ref()?)));
    let size = |(_, clique): &(_, &String)| members.clone().filter(|it| it.1 == *clique).count();
    let (_, usual) = members.clone().max_by_key(size)?;
    let (gpu, clique) = members.clone().find(|(_, clique)| *clique != usual)?;
    Some(format!(
        "GPU {} ({}) is in clique {clique}, and others are in {usual}",
        gpu.index, gpu.uuid
    ))
}

/// One instance for each GPU. An attribute whose value is not known is left out.
/// A GPU that only the PCI bus shows has nothing but its health.
pub fn features(inventory: &Inventory, unhealthy: &UnhealthyReasons) -> FeatureSet {
    let instance = |gpu: &Gpu| {
        let mig = match gpu.mig {
            Mig::Unsupported => "unsupported",
            Mig::Disabled => "disabled",
            Mig::Enabled(_) => "enabled",
        };
        let compute = compute_capability(gpu);
        let attributes = [
            ("product", Some(label_value(&gpu.name, ""))),
            ("family", compute.map(|it| family(it).into())),
            ("compute_major", compute.map(|it| it.0.to_string())),
            ("compute_minor", compute.map(|it| it.1.to_string())),
            ("memory", memory_mib(gpu).map(|it| it.to_string())),
            ("mig", Some(mig.into())),
            ("numa_node", gpu.numa_node.map(|it| it.to_string())),
        ];
        let repairs = unhealthy
            .iter()
            .filter(|(id, _)| gpu.has(id))
            .map(|(_, it)| it.repair);
        (attributes.into_iter())
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .chain(health::attributes(repairs.max().unwrap_or_default()))
            .collect()
    };
    let unlisted = unhealthy
        .iter()
        .filter(|(id, _)| !inventory.gpus.iter().any(|gpu| gpu.has(id)));
    let instances = (usable(inventory).into_iter().map(instance))
        .chain(unlisted.map(|(_, it)| health::attributes(it.repair)));
    FeatureSet::of_instances(instances.collect())
}

struct GfdLabels<'a> {
    config: &'a NvidiaConfig,
    /// The resources without and with sharing, if that has keys which GFD does not know.
    plans: Option<(ResourcePlan<'a>, ResourcePlan<'a>)>,
    all: Attributes,
}

impl GfdLabels<'_> {
    /// Sets `nvidia.com/<group>.<name>`.
    fn set(&mut self, group: &str, name: &str, value: &(impl ToString + ?Sized)) {
        let key = format!("nvidia.com/{group}.{name}");
        if names::check_key(&key).is_ok() {
            self.all.insert(key, label_value(&value.to_string(), ""));
        }
    }

    fn versions(&mut self, inventory: &Inventory) {
        let full = &inventory.driver_version;
        if !full.is_empty() {
            let mut parts = full.split('.');
            for (old, new) in [("major", "major"), ("minor", "minor"), ("rev", "revision")] {
                let part = parts.next().unwrap_or_default();
                self.set("cuda.driver", old, part);
                self.set("cuda.driver-version", new, part);
            }
            self.set("cuda.driver-version", "full", full);
        }
        if let Some(version) = inventory.cuda_version {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            for group in ["cuda.runtime", "cuda.runtime-version"] {
                self.set(group, "major", &major);
                self.set(group, "minor", &minor);
            }
            self.set("cuda.runtime-version", "full", &format!("{major}.{minor}"));
        }
    }

    fn machine(&mut self, gpus: &[&Gpu], facts: &HostFacts) {
        let machine = facts.machine_type.as_deref();
        self.set("gpu", "machine", machine.unwrap_or("unknown"));
        let mode = match common_value(gpus.iter().map(|gpu| gpu.pci_class)).flatten() {
            Some(VGA_CONTROLLER) => "graphics",
            Some(THREE_D_CONTROLLER) => "compute",
            _ => "unknown",
        };
        self.set("gpu", "mode", mode);
        if let Some(clique) = common_value(gpus.iter().filter_map(|gpu| gpu.clique.as_ref())) {
            self.set("gpu", "clique", clique);
        }
        let mig = gpus.iter().any(|gpu| gpu.mig != Mig::Unsupported);
        self.set("mig", "capable", &mig);
        let mps = self.config.sharing.is_mps() && !gpus.iter().copied().all(has_mig_on);
        self.set("mps", "capable", &mps);
        if let Some(vgpu) = &facts.vgpu {
            self.set("vgpu", "present", &(*vgpu != Vgpu::Absent));
        }
        if let Some(Vgpu::Present(Some(driver))) = &facts.vgpu {
            self.set("vgpu", "host-driver-version", &driver.version);
            self.set("vgpu", "host-driver-branch", &driver.branch);
        }
    }

    /// Describes the main model among the GPUs that have MIG on, or among the others.
    fn model(&mut self, gpus: &[&Gpu], mig_on: bool) {
        let count = |gpu: &Gpu| gpus.iter().filter(|it| it.name == gpu.name).count();
        let is_for_compute = |gpu: &Gpu| gpu.pci_class == Some(THREE_D_CONTROLLER);
        let among = || gpus.iter().filter(|gpu| has_mig_on(gpu) == mig_on);
        let main =
            among().max_by_key(|&it| (is_for_compute(it), count(it), it.memory_bytes, &it.name));
        // GPUs of one model differ in memory if ECC is on for some. GFD takes the last.
        let Some(gpu) = main.and_then(|main| among().rfind(|gpu| gpu.name == main.name)) else {
            return;
        };
        if mig_on {
            self.quantities("gpu", &label_value(&gpu.name, ""), count(gpu), 0, "none");
        } else {
            self.resource("gpu", &gpu.name, "", count(gpu));
        }
        if let Some(memory) = memory_mib(gpu) {
            self.set("gpu", "memory", &memory);
        }
        if let Some(compute) = compute_capability(gpu) {
            self.set("gpu", "family", family(compute));
            self.set("gpu", "compute.major", &compute.0);
            self.set("gpu", "compute.minor", &compute.1);
        }
    }

    fn single(&mut self, gpus: &[&Gpu]) {
        self.set("mig", "strategy", "single");
        let Some(first) = gpus.iter().find(|gpu| has_mig_on(gpu)) else {
            return;
        };
        let profiles = profiles(gpus);
        if profiles.len() != 1 || gpus.iter().any(|gpu| GpuUnit::parts(gpu).next().is_none()) {
            self.quantities("gpu", &label_value(&first.name, "-MIG-INVALID"), 0, 0, "");
            return self.set("gpu", "memory", &0);
        }
        for (profile, (unit, count)) in profiles {
            self.profile("gpu", &profile, unit, count);
        }
    }

    fn mixed(&mut self, gpus: &[&Gpu]) {
        self.set("mig", "strategy", "mixed");
        for (profile, (unit, count)) in profiles(gpus) {
            self.profile(&format!("mig-{profile}"), &profile, unit, count);
        }
    }

    fn profile(&mut self, group: &str, profile: &str, unit: GpuUnit, count: usize) {
        self.resource(group, &unit.gpu.name, &format!("-MIG-{profile}"), count);
        let attributes = unit.mig.map(|mig| mig.attributes).unwrap_or_default();
        self.set(group, "memory", &attributes.memory_mib);
        for (name, value) in [
            ("multiprocessors", attributes.multiprocessors),
            ("slices.gi", attributes.gpu_slices),
            ("slices.ci", attributes.compute_slices),
            ("engines.copy", attributes.copy_engines),
            ("engines.decoder", attributes.decoders),
            ("engines.encoder", attributes.encoders),
            ("engines.jpeg", attributes.jpeg_engines),
            ("engines.ofa", attributes.ofa_engines),
        ] {
            self.set(group, name, &value);
        }
    }

    /// Describes the resource `nvidia.com/<group>`, and each that `rename` makes of it.
    fn resource(&mut self, group: &str, model: &str, suffix: &str, count: usize) {
        let resource = format!("nvidia.com/{group}");
        let sharing = self.config.sharing.in_force();
        let describe = |labels: &mut Self, group: &str, count, replicas, is_marked| {
            let strategy = match sharing.filter(|_| replicas > 1 || is_marked) {
                None => "none",
                Some((SharingStrategy::TimeSlicing, _)) => "time-slicing",
                Some((SharingStrategy::Mps, _)) => "mps",
            };
            let mark = if is_marked { "-SHARED" } else { "" };
            let product = label_value(model, &format!("{suffix}{mark}"));
            labels.quantities(group, &product, count, replicas, strategy);
        };
        let shares = sharing.iter().flat_map(|(_, it)| &it.resources);
        let mut shares = shares.filter(|share| share.name == resource);
        let Some(offered) = self.offered_replicas(&resource) else {
            let replicas = shares.next().map_or(1, |share| share.replicas);
            let is_renamed = sharing.is_some_and(|(_, it)| it.rename_by_default);
            return describe(self, group, count, replicas, replicas > 1 && !is_renamed);
        };
        let fewest = |replicas: &[u32]| replicas.iter().copied().min().unwrap_or(1);
        for name in shares.filter_map(|share| share.rename.as_deref()) {
            if let Some(replicas) = offered.get(name).filter(|_| name != resource) {
                let group = name.trim_start_matches("nvidia.com/");
                describe(self, group, replicas.len(), fewest(replicas), false);
            }
        }
        let kept = offered.get(&resource);
        let is_marked = kept.is_some_and(|kept| kept.iter().any(|&it| it > 1));
        let replicas = kept
            .cloned()
            .unwrap_or_else(|| offered.into_values().flatten().collect());
        describe(self, group, count, fewest(&replicas), is_marked);
    }

    /// For the devices that would be `resource` without sharing: the replicas of each, by the
    /// resource that it is offered as.
    fn offered_replicas(&self, resource: &str) -> Option<BTreeMap<String, Vec<u32>>> {
        let (unshared, shared) = self.plans.as_ref()?;
        let members = unshared.resources.get(resource)?;
        let mut offered = BTreeMap::<_, Vec<_>>::new();
        for (name, units) in &shared.resources {
            for unit in units
                .iter()
                .filter(|unit| members.iter().any(|it| it.uuid() == unit.uuid()))
            {
                offered
                    .entry(name.clone())
                    .or_default()
                    .push(unit.replicas.unwrap_or(1));
            }
        }
        Some(offered)
    }

    fn quantities(
        &mut self,
        group: &str,
        product: &str,
        count: usize,
        replicas: u32,
        strategy: &str,
    ) {
        self.set(group, "product", product);
        self.set(group, "count", &count);
        self.set(group, "replicas", &replicas);
        self.set(group, "sharing-strategy", strategy);
    }
}

/// The first MIG device of each profile, and how many there are.
fn profiles<'a>(gpus: &[&'a Gpu]) -> BTreeMap<String, (GpuUnit<'a>, usize)> {
    let mut profiles = BTreeMap::new();
    for unit in gpus.iter().copied().flat_map(GpuUnit::parts) {
        let profile = unit.profile().unwrap_or_default();
        profiles.entry(profile).or_insert((unit, 0)).1 += 1;
    }
    profiles
}

/// The value, if there is one and all are equal.
fn common_value<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)
}

fn memory_mib(gpu: &Gpu) -> Option<u64> {
    Some(gpu.memory_bytes? >> 20).filter(|&mib| mib != 0)
}

fn compute_capability(gpu: &Gpu) -> Option<(u32, u32)> {
    gpu.compute_capability.filter(|&(major, _)| major != 0)
}

fn family(compute_capability: (u32, u32)) -> &'static str {
    match compute_capability {
        (1, _) => "tesla",
        (2, _) => "fermi",
        (3, _) => "kepler",
        (5, _) => "maxwell",
        (6, _) => "pascal",
        (7, ..5) => "volta",
        (7, _) => "turing",
        (8, ..9) => "ampere",
        (8, _) => "ada-lovelace",
        (9, _) => "hopper",
        (10 | 12, _) => "blackwell",
        (13, _) => "rubin",
        _ => "undefined",
    }
}

/// `text` as GFD cleans it, then `suffix`. Where that would be no valid value, `text` is shortened
/// and loses the punctuation at its ends.
fn label_value(text: &str, suffix: &str) -> String {
    let is_kept = |c: &char| c.is_ascii_alphanumeric() || "-_. ".contains(*c);
    let is_punctuation = |c: char| !c.is_ascii_alphanumeric();
    let kept: String = text.chars().filter(is_kept).collect();
    let joined = kept.split_whitespace().collect::<Vec<_>>().join("-");
    let mut value = joined.trim_start_matches(is_punctuation).to_owned();
    if value.len() + suffix.len() > MAX_VALUE {
        value.truncate(MAX_VALUE.saturating_sub(suffix.len()));
        value.truncate(value.trim_end_matches(is_punctuation).len());
    }
    value.push_str(suffix);
    value.truncate(MAX_VALUE);
    value.trim_matches(is_punctuation).to_owned()
}
