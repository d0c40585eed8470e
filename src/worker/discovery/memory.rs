//! The size of the memory, NUMA nodes, swap, huge pages and persistent memory.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, attributes, instances, true_if},
};
use crate::{
    features::{Attributes, FeatureSet, Features, Packed},
    files::dir::{ReadError, optional},
    worker::config::WorkerConfig,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "memory",
    sets: &[
        SetReader::new("memory.info", info),
        SetReader::new("memory.numa", numa),
        SetReader::new("memory.swap", swap),
        SetReader::new("memory.hugepages", huge_pages),
        SetReader::in_sysfs("memory.nv", persistent),
    ],
    labels,
};

fn info(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let table = context.root.text("proc/meminfo")?;
    let line = table
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"));
    let kib = line.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok());
    let kib = kib.ok_or_else(|| {
        ReadError::new(
            context.root.show("proc/meminfo"),
            std::io::Error::other("it has no MemTotal"),
        )
    })?;
    Ok(ReadResult::attributes([(
        "total_mib",
        (kib >> 10).to_string(),
    )]))
}

fn numa(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let count = context.root.enter("sys/bus/node/devices")?.names()?.len();
    Ok(ReadResult::attributes([
        ("is_numa", (count > 1).to_string()),
        ("node_count", count.to_string()),
    ]))
}

fn swap(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let table = context.root.text("proc/swaps")?;
    // The first line is a heading.
    let enabled = table.lines().count() > 1;
    Ok(ReadResult::attributes([("enabled", enabled.to_string())]))
}

fn huge_pages(context: &ReadContext) -> Result<ReadResult, ReadError> {
    const PATH: &str = "sys/kernel/mm/hugepages";
    let Some(dir) = optional(context.root.enter(PATH))? else {
        let none = ReadResult::attributes([("enabled", "false".into())]);
        return Ok(none.unless_remembered(&context.root.show(PATH)));
    };
    let (mut pages, mut gaps) = (Attributes::new(), OptionalFileErrors::default());
    for (folder, dir) in dir.folders()? {
        if let Some(name) = resource_name(&folder) {
            gaps.read(&mut pages, &name, &dir, "nr_hugepages");
        }
    }
    let mut counts = pages.values().filter_map(|count| count.parse::<u64>().ok());
    let enabled = counts.any(|count| count > 0);
    pages.insert("enabled".into(), enabled.to_string());
    Ok(gaps.into_result(FeatureSet::of_attributes(pages)))
}

/// Kubernetes' name for a page size: `hugepages-2048kB` is `hugepages-2Mi`.
fn resource_name(folder: &str) -> Option<String> {
    let size = folder.strip_prefix("hugepages-")?.strip_suffix("kB")?;
    let (mut size, mut unit) = (size.parse::<u64>().ok()?, "Ki");
    for larger in ["Mi", "Gi", "Ti"] {
        if size.is_multiple_of(1024) {
            (size, unit) = (size / 1024, larger);
        }
    }
    Some(format!("hugepages-{size}{unit}"))
}

fn persistent(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let (mut devices, mut gaps) = (Vec::new(), OptionalFileErrors::default());
    // The bus comes and goes with the module libnvdimm.
    let bus = context.root.enter("sys/bus/nd/devices");
    for (name, dir) in optional(bus.and_then(|bus| bus.folders()))?.unwrap_or_default() {
        let mut device = Attributes::from([("name".into(), name)]);
        for name in ["devtype", "mode"] {
            gaps.read(&mut device, name, &dir, name);
        }
        devices.push(device);
    }
    Ok(gaps.into_result(FeatureSet::of_instances(devices)))
}

fn labels(features: &Features, _: &WorkerConfig) -> Attributes {
    let is_true = |set, name| attributes(features, set).has(name, "true");
    let persistent = instances(features, "memory.nv");
    let is_dax = |device: &Packed| device.has("devtype", "nd_dax");
    true_if([
        ("numa", is_true("memory.numa", "is_numa")),
        ("swap", is_true("memory.swap", "enabled")),
        ("nv.present", !persistent.is_empty()),
        ("nv.dax", persistent.iter().any(is_dax)),
    ])
}
