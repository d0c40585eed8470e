//! USB devices.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, instances},
};
use crate::{
    features::{Attributes, FeatureSet, Features},
    files::dir::{Dir, ReadError, optional},
    worker::config::{Bus, Usb, WorkerConfig},
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: Usb::NAME,
    sets: &[SetReader::in_sysfs("usb.device", devices)],
    labels,
};

const FILES: [(&str, &str); 4] = [
    ("class", "bDeviceClass"),
    ("vendor", "idVendor"),
    ("device", "idProduct"),
    ("serial", "serial"),
];

fn devices(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let (mut devices, mut gaps) = (Vec::new(), OptionalFileErrors::default());
    // The bus comes and goes with the module usbcore.
    let bus = context.root.enter("sys/bus/usb/devices");
    for (_, dir) in optional(bus.and_then(|bus| bus.folders()))?.unwrap_or_default() {
        let mut device = Attributes::new();
        for (name, file) in FILES {
            gaps.read(&mut device, name, &dir, file);
        }
        device.retain(|_, value| !value.is_empty());
        // Skip interfaces, which are listed beside devices. Checking after the reads also skips a
        // device that was unplugged meanwhile.
        if !dir.has("idProduct")? {
            continue;
        }
        if device.get("class").is_some_and(|class| class == "00") {
            for class in optional(interface_classes(&dir))?.unwrap_or_default() {
                device.insert("class".into(), class);
                devices.push(device.clone());
            }
        } else {
            devices.push(device);
        }
    }
    Ok(gaps.into_result(FeatureSet::of_instances(devices)))
}

/// Class `00` leaves it to each interface to have one.
fn interface_classes(device: &Dir) -> Result<Vec<String>, ReadError> {
    let folders = device.folders()?;
    let class = |(_, dir): &(String, Dir)| optional(dir.text("bInterfaceClass")).transpose();
    folders.iter().filter_map(class).collect()
}

fn labels(features: &Features, config: &WorkerConfig) -> Attributes {
    instances(features, "usb.device")
        .iter()
        .filter_map(|device| config.sources.usb.label_name(device))
        .map(|id| (format!("{id}.present"), "true".into()))
        .collect()
}
