//! Network interfaces.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, instances, true_if},
};
use crate::{
    features::{Attributes, FeatureSet, Features},
    files::dir::ReadError,
    worker::config::WorkerConfig,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "network",
    sets: &[
        SetReader::new("network.device", |context| interfaces(context, true)),
        SetReader::new("network.virtual", |context| interfaces(context, false)),
    ],
    labels,
};

/// The interfaces that have a device behind them, or those that do not.
fn interfaces(context: &ReadContext, physical: bool) -> Result<ReadResult, ReadError> {
    let (mut interfaces, mut gaps) = (Vec::new(), OptionalFileErrors::default());
    for (name, dir) in context.root.enter("sys/class/net")?.folders()? {
        if dir.has("device")? != physical {
            continue;
        }
        let mut interface = Attributes::from([("name".into(), name)]);
        for name in ["operstate", "mtu"] {
            gaps.read(&mut interface, name, &dir, name);
        }
        // The driver is asked for this one, and has many ways to say that it does not know.
        if let Ok(speed) = dir.text("speed") {
            interface.insert("speed".into(), speed);
        }
        if physical {
            for name in ["sriov_numvfs", "sriov_totalvfs"] {
                gaps.read(&mut interface, name, &dir, &format!("device/{name}"));
            }
        }
        interfaces.push(interface);
    }
    Ok(gaps.into_result(FeatureSet::of_instances(interfaces)))
}

fn labels(features: &Features, _: &WorkerConfig) -> Attributes {
    let any = |name| {
        let devices = instances(features, "network.device").iter();
        devices
            .filter_map(|device| device.get(name)?.parse::<u64>().ok())
            .any(|count| count > 0)
    };
    true_if([
        ("sriov.capable", any("sriov_totalvfs")),
        ("sriov.configured", any("sriov_numvfs")),
    ])
}
