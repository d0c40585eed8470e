//! The node's name, its operating system and its firmware's description of it.

use super::{
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, attributes, is_number},
};
use crate::{
    features::{Attributes, FeatureSet, Features},
    files::dir::ReadError,
    worker::config::WorkerConfig,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "system",
    sets: &[
        SetReader::new("system.name", |context| {
            Ok(ReadResult::attributes([(
                "nodename",
                context.node_name.into(),
            )]))
        }),
        SetReader::new("system.osrelease", os_release),
        SetReader::new("system.dmiid", dmi),
    ],
    labels,
};

/// The last three are OpenShift's, whose driver pods select on `OSTREE_VERSION`.
const LABELLED: [&str; 7] = [
    "ID",
    "VERSION_ID",
    "VERSION_ID.major",
    "VERSION_ID.minor",
    "OSTREE_VERSION",
    "RHEL_VERSION",
    "OPENSHIFT_VERSION",
];

/// The ones that anybody may read: no serial numbers.
const DMI_FILES: [&str; 16] = [
    "bios_date",
    "bios_vendor",
    "bios_version",
    "board_asset_tag",
    "board_name",
    "board_vendor",
    "board_version",
    "chassis_asset_tag",
    "chassis_type",
    "chassis_vendor",
    "chassis_version",
    "product_family",
    "product_name",
    "product_sku",
    "product_version",
    "sys_vendor",
];

fn os_release(context: &ReadContext) -> Result<ReadResult, ReadError> {
    const PATH: &str = "etc/os-release";
    let release = parse_os_release(&context.root.text(PATH)?);
    let empty = release.is_empty();
    let result = ReadResult::from(FeatureSet::of_attributes(release));
    // If the bind mount of this one file is lost, an empty file is left in its place.
    Ok(if empty {
        result.unless_remembered(&context.root.show(PATH))
    } else {
        result
    })
}

fn parse_os_release(text: &str) -> Attributes {
    let is_key =
        |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let mut release: Attributes = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| line.trim_end().split_once('='))
        .filter(|(key, value)| is_key(key) && !value.is_empty())
        .map(|(key, value)| (key.into(), value.trim_matches(['"', '\'']).into()))
        .collect();
    let version = release.get("VERSION_ID").cloned().unwrap_or_default();
    let numbers = version.split('.').take_while(|part| is_number(part));
    for (part, number) in ["major", "minor"].into_iter().zip(numbers) {
        release.insert(format!("VERSION_ID.{part}"), number.to_owned());
    }
    release
}

fn dmi(context: &ReadContext) -> Result<ReadResult, ReadError> {
    const PATH: &str = "sys/devices/virtual/dmi/id";
    let dir = context.root.enter(PATH)?;
    let (mut found, mut gaps) = (Attributes::new(), OptionalFileErrors::default());
    for name in DMI_FILES {
        gaps.read(&mut found, name, &dir, name);
    }
    Ok(match gaps.first() {
        _ if !found.is_empty() => gaps.into_result(FeatureSet::of_attributes(found)),
        Some(reason) => ReadResult::Failed(reason.clone()),
        None => ReadResult::missing(&context.root.show(PATH)),
    })
}

fn labels(features: &Features, _: &WorkerConfig) -> Attributes {
    let release = attributes(features, "system.osrelease");
    let label = |key| Some((format!("os_release.{key}"), release.get(key)?.into()));
    LABELLED.into_iter().filter_map(label).collect()
}
