//! The attributes and capacities by which claims select a GPU.

use k8s_openapi::{
    api::resource::v1::{Device, DeviceAttribute, DeviceCapacity},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::devices::{
    dra::UUID_ATTRIBUTE,
    nvidia::{
        inventory::{Inventory, MigDevice},
        plan::GpuUnit,
    },
};

/// The longest string or version in a slice.
const MAX_VALUE_BYTES: usize = 64;
/// A GPU has 8 today, and a device may have 32 attributes and capacities in all.
const MAX_MEMORY_SLICES: usize = 8;

/// By `nvmlBrandType_t`.
const BRANDS: [&str; 17] = [
    "Unknown",
    "Quadro",
    "Tesla",
    "NVS",
    "Grid",
    "GeForce",
    "Titan",
    "NvidiaVApps",
    "NvidiaVPC",
    "NvidiaVCS",
    "NvidiaVWS",
    "NvidiaCloudGaming",
    "QuadroRTX",
    "NvidiaRTX",
    "Nvidia",
    "GeForceRTX",
    "TitanRTX",
];
/// By `nvmlDeviceArchitecture_t`.
const ARCHITECTURES: [&str; 11] = [
    "Unknown",
    "Unknown",
    "Kepler",
    "Maxwell",
    "Pascal",
    "Volta",
    "Turing",
    "Ampere",
    "Ada Lovelace",
    "Hopper",
    "Blackwell",
];
/// By `nvmlDeviceAddressingModeType_t`.
const ADDRESSING_MODES: [&str; 3] = ["None", "HMM", "ATS"];

pub fn device(name: String, unit: &GpuUnit, inventory: &Inventory) -> Device {
    let gpu = unit.gpu;
    let word = |words: &[&'static str], number: Option<u32>| {
        words.get(usize::try_from(number?).ok()?).copied()
    };
    let profile = profile(unit);
    let strings = [
        ("type", Some(if unit.mig.is_some() { "mig" } else { "gpu" })),
        (UUID_ATTRIBUTE, Some(unit.uuid())),
        ("parentUUID", unit.mig.map(|_| gpu.uuid.as_str())),
        ("profile", profile.as_deref()),
        ("productName", Some(&gpu.name)),
        // A selector fails on a device that lacks its attribute, so these two are always there.
        ("brand", word(&BRANDS, gpu.brand).or(Some("Unknown"))),
        (
            "architecture",
            word(&ARCHITECTURES, gpu.architecture).or(Some("Unknown")),
        ),
        (
            "addressingMode",
            word(&ADDRESSING_MODES, gpu.addressing_mode),
        ),
        (
            "resource.kubernetes.io/pciBusID",
            Some(gpu.bus_id.as_str()).filter(|it| !it.is_empty()),
        ),
        ("resource.kubernetes.io/pcieRoot", gpu.pcie_root.as_deref()),
    ];
    let strings = strings.into_iter().filter_map(|(key, value)| {
        let string = value.map(|it| it[..it.floor_char_boundary(MAX_VALUE_BYTES)].to_owned());
        string.is_some().then(|| {
            (
                key.to_owned(),
                DeviceAttribute {
                    string,
                    ..DeviceAttribute::default()
                },
            )
        })
    });
    let versions = [
        (
            "cudaComputeCapability",
            gpu.compute_capability
                .map(|(major, minor)| format!("{major}.{minor}.0")),
        ),
        ("driverVersion", semver(&inventory.driver_version)),
        (
            "cudaDriverVersion",
            inventory
                .cuda_version
                .map(|it| format!("{}.{}.0", it / 1000, it % 1000 / 10)),
        ),
    ];
    let versions = versions
        .into_iter()
        .filter(|(_, version)| version.is_some());
    let versions = versions.map(|(key, version)| {
        (
            key.to_owned(),
            DeviceAttribute {
                version,
                ..DeviceAttribute::default()
            },
        )
    });

    // NVIDIA's driver has dropped this, but its example of time-slicing still selects by it.
    let int = Some(gpu.index.into());
    let index = unit.mig.is_none().then(|| {
        (
            "index".to_owned(),
            DeviceAttribute {
                int,
                ..DeviceAttribute::default()
            },
        )
    });

    let whole = || Vec::from_iter(gpu.memory_bytes.map(|bytes| ("memory".into(), bytes)));
    let capacity = unit
        .mig
        .map_or_else(whole, mig_capacity)
        .into_iter()
        .map(|(key, amount)| {
            (
                key,
                DeviceCapacity {
                    value: quantity(amount),
                    request_policy: None,
                },
            )
        });
    Device {
        name,
        attributes: Some(strings.chain(versions).chain(index).collect()),
        capacity: Some(capacity.collect())
            .filter(|it: &std::collections::BTreeMap<_, _>| !it.is_empty()),
        ..Device::default()
    }
}

/// A MIG device's profile as `nvidia-smi` spells it, such as `1g.5gb+me`.
pub fn profile(unit: &GpuUnit) -> Option<String> {
    Some(unit.profile()?.replacen("gb.", "gb+", 1))
}

fn mig_capacity(mig: &MigDevice) -> Vec<(String, u64)> {
    let it = mig.attributes;
    let engines = [
        ("multiprocessors", it.multiprocessors),
        ("copyEngines", it.copy_engines),
        ("decoders", it.decoders),
        ("encoders", it.encoders),
        ("jpegEngines", it.jpeg_engines),
        ("ofaEngines", it.ofa_engines),
    ];
    let slices = mig
        .placement
        .iter()
        .flat_map(|it| it.start..it.start.saturating_add(it.size));
    let slices = slices
        .take(MAX_MEMORY_SLICES)
        .map(|slice| (format!("memorySlice{slice}"), 1));
    (engines
        .into_iter()
        .map(|(key, count)| (key.into(), count.into())))
    .chain([("memory".into(), it.memory_mib << 20)])
    .chain(slices)
    .collect()
}

/// The API server takes only strict semantic versions, so `580.65.06` becomes `580.65.6`.
fn semver(version: &str) -> Option<String> {
    let mut parts = version.split('.').map(|part| part.parse::<u32>().ok());
    let major = parts.next()??;
    let [minor, patch] = [parts.next(), parts.next()].map(|it| it.unwrap_or(Some(0)));
    Some(format!("{major}.{}.{}", minor?, patch?))
}

/// In the form that the API server stores, so that an unchanged slice compares as equal.
fn quantity(amount: u64) -> Quantity {
    let units = [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")];
    let fitting = units
        .into_iter()
        .find(|&(bits, _)| amount != 0 && amount.trailing_zeros() >= bits);
    let (bits, suffix) = fitting.unwrap_or((0, ""));
    Quantity(format!("{}{suffix}", amount >> bits))
}
