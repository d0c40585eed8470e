//! PCI devices.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, instances},
};
use crate::{
    features::{Attributes, FeatureSet, Features},
    files::dir::{Dir, ReadError, optional},
    worker::config::{Bus, Pci, WorkerConfig},
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: Pci::NAME,
    sets: &[SetReader::new("pci.device", devices)],
    labels,
};

const OPTIONAL: [&str; 3] = [
    "sriov_totalvfs",
    "iommu_group/type",
    "iommu/intel-iommu/version",
];

fn devices(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let (mut devices, mut gaps) = (Vec::new(), OptionalFileErrors::default());
    let bus = context.root.enter("sys/bus/pci/devices")?;
    for name in bus.names()? {
        let identified = bus.enter(&name).and_then(|dir| Ok((identify(&dir)?, dir)));
        let Some((mut device, dir)) = optional(identified)? else {
            continue;
        };
        for name in OPTIONAL {
            gaps.read(&mut device, name, &dir, name);
        }
        devices.push(device);
    }
    Ok(gaps.into_result(FeatureSet::of_instances(devices)))
}

fn identify(dir: &Dir) -> Result<Attributes, ReadError> {
    let read = |&name: &&str| {
        let text = dir.text(name)?;
        let digits = text.strip_prefix("0x").unwrap_or(&text).chars();
        // A class ends in two digits for the programming interface, which are dropped.
        let length = if name == "class" { 4 } else { usize::MAX };
        Ok((name.to_owned(), digits.take(length).collect()))
    };
    Pci::FIELDS.iter().map(read).collect()
}

fn labels(features: &Features, config: &WorkerConfig) -> Attributes {
    let mut labels = Attributes::new();
    for device in instances(features, "pci.device") {
        let Some(id) = config.sources.pci.label_name(device) else {
            continue;
        };
        labels.insert(format!("{id}.present"), "true".into());
        if device.get("sriov_totalvfs").is_some() {
            labels.insert(format!("{id}.sriov.capable"), "true".into());
        }
    }
    labels
}
