//! Block devices.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, instances, true_if},
};
use crate::{
    features::{Attributes, FeatureSet},
    files::dir::ReadError,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "storage",
    sets: &[SetReader::new("storage.block", disks)],
    labels: |features, _| {
        let disks = instances(features, "storage.block");
        let solid = disks.iter().any(|disk| disk.has("rotational", "0"));
        true_if([("nonrotationaldisk", solid)])
    },
};

fn disks(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let (mut disks, mut gaps) = (Vec::new(), OptionalFileErrors::default());
    for (name, dir) in context.root.enter("sys/block")?.folders()? {
        let mut disk = Attributes::from([("name".into(), name)]);
        for name in ["dax", "rotational", "nr_zones", "zoned"] {
            gaps.read(&mut disk, name, &dir, &format!("queue/{name}"));
        }
        disks.push(disk);
    }
    Ok(gaps.into_result(FeatureSet::of_instances(disks)))
}
