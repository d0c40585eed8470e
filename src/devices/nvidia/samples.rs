//! Machines and configs for tests.

use std::{fs, path::Path};

use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    config::NvidiaConfig,
    inventory::{Gpu, Inventory, Mig, MigAttributes, MigDevice},
};
use crate::files::yaml;

pub fn config(text: &str) -> NvidiaConfig {
    let documents = yaml::parse("config", text.as_bytes()).unwrap();
    documents
        .first()
        .map_or_else(NvidiaConfig::default, |document| {
            let decoded = document.decode().unwrap();
            assert_eq!(decoded.unknown_keys, []);
            decoded.value
        })
}

pub fn a100() -> Gpu {
    Gpu {
        name: "NVIDIA A100-SXM4-40GB".into(),
        pci_class: Some(0x03_0200),
        memory_bytes: Some(40 << 30),
        compute_capability: Some((8, 0)),
        mig: Mig::Disabled,
        ..Gpu::default()
    }
}

/// A MIG device of an A100 with 40 GB.
pub fn slice(slices: u32) -> MigDevice {
    let memory_mib = match slices {
        1 => 4864,
        2 => 9984,
        3 | 4 => 20096,
        _ => 40192,
    };
    MigDevice {
        attributes: MigAttributes {
            memory_mib,
            multiprocessors: 14 * slices,
            gpu_slices: slices,
            compute_slices: slices,
            copy_engines: slices,
            decoders: slices.div_ceil(2),
            ..MigAttributes::default()
        },
        ..MigDevice::default()
    }
}

/// An A100 with MIG devices of so many slices each.
pub fn with_mig(slices: &[u32]) -> Gpu {
    Gpu {
        mig: Mig::Enabled(slices.iter().copied().map(slice).collect()),
        ..a100()
    }
}

/// GPU 1 is `GPU-1`, with the minor 11, on NUMA node 1. Its first MIG device is `MIG-1-0`, in GPU
/// instance 1.
pub fn machine(gpus: impl IntoIterator<Item = Gpu>) -> Inventory {
    let number = |(index, mut gpu): (u32, Gpu)| {
        (gpu.index, gpu.uuid) = (index, format!("GPU-{index}"));
        (gpu.minor, gpu.numa_node) = (Some(10 + index), Some(index));
        if let Mig::Enabled(devices) = &mut gpu.mig {
            for (place, device) in (0..).zip(devices) {
                (device.index, device.gpu_instance) = (place, place + 1);
                device.uuid = format!("MIG-{index}-{place}");
            }
        }
        gpu
    };
    Inventory {
        driver_version: "550.54.15".into(),
        cuda_version: Some(12040),
        gpus: (0..).zip(gpus).map(number).collect(),
    }
}

/// Writes a file, and the folders above it.
pub fn put(root: &Path, path: &str, contents: impl AsRef<[u8]>) {
    let path = root.join(path.trim_start_matches('/'));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn any_machine() -> impl Strategy<Value = Inventory> {
    let with_mig = prop::collection::vec(1..4_u32, 0..4).prop_map(|slices| with_mig(&slices));
    prop::collection::vec(prop_oneof![Just(a100()), with_mig], 0..5).prop_map(machine)
}

pub fn any_config() -> impl Strategy<Value = NvidiaConfig> {
    let one_of = |words: &'static [&str]| prop::sample::select(words);
    let name = || one_of(&["gpu", "mig-1g.5gb", "mig-2g.10gb", "other"]);
    let devices = one_of(&["all", "1", "3", "[0, '1:0']", "[GPU-1, GPU-1, MIG-0-0]"]);
    let share = (name(), prop::option::of(name()), devices, 2..5).prop_map(
        |(name, rename, devices, replicas)| {
            let rename = rename.unwrap_or("null");
            format!("{{name: {name}, rename: {rename}, devices: {devices}, replicas: {replicas}}}")
        },
    );
    let shares = prop::collection::vec(share, 1..4).prop_map(|shares| shares.join(","));
    let (mig, way) = (
        one_of(&["none", "single", "mixed"]),
        one_of(&["timeSlicing", "mps"]),
    );
    (mig, way, any::<bool>(), shares).prop_map(|(mig, way, renames, shares)| {
        config(&format!(
            "flags: {{migStrategy: {mig}}}\n\
             sharing: {{{way}: {{renameByDefault: {renames}, resources: [{shares}]}}}}"
        ))
    })
}
