//! Made-up machines of real size: what their workers report, and their Nodes. The same on every run.

use std::{collections::BTreeSet, iter::repeat_with, sync::Arc};

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::features::{
    Attributes, FeatureSet, Features, FeaturesSpec, Origin, Reading, Report, origins,
};

const KINDS: usize = 20;
const LABELS: usize = 70;
pub const CONDITIONS: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"];

/// In the order of `index`.
pub fn name(index: usize) -> String {
    format!("node-{index:06}.compute.internal")
}

/// Machines of one kind differ in their name, their serials and the names of their pods' interfaces.
pub fn reports(nodes: usize) -> Vec<Arc<Report>> {
    let kinds: Vec<_> = (0..KINDS).map(kind).collect();
    let report = |index: usize| {
        let mut report = kinds[index % KINDS].clone();
        let rng = &mut Rng::with_seed(index as u64);
        let dmi = report.features.get("system.dmiid").cloned();
        let mut dmi = (dmi.and_then(|set| set.attributes).unwrap_or_default()).unpack();
        dmi.insert("board_asset_tag".into(), hex(rng, 16));
        let usb = format!("class=08 vendor=0781 device=5583 serial={}", hex(rng, 20));
        let veth = || format!("name=veth{} operstate=up speed=10000 mtu=1450", hex(rng, 8));
        let sets = &mut report.features;
        sets.insert(
            "system.name",
            attributes(&format!("nodename={}", name(index))),
        );
        sets.insert("system.dmiid", FeatureSet::of_attributes(dmi));
        sets.insert("usb.device", instances([usb]));
        sets.insert("network.virtual", instances(repeat_with(veth).take(4)));
        Arc::new(report)
    };
    (0..nodes).map(report).collect()
}

/// `report`, with something of its own in every set and among its labels.
pub fn unshared(index: usize, report: &Report) -> Report {
    let mark = |(name, reading): (&str, &Reading)| {
        let mut reading = reading.clone();
        if let Reading::Found(set) = &mut reading {
            let attributes = Arc::make_mut(set).attributes.get_or_insert_default();
            *attributes = attributes.and(&pairs(&format!("serial={index}")).into());
        }
        (name.to_owned(), reading)
    };
    let mut labels = report.labels.clone();
    labels.insert(label(&format!("serial-{index}")), "true".into());
    Report {
        holds: Vec::new(),
        features: report.features.iter().map(mark).collect(),
        origins: origins_of(&labels),
        labels,
        warnings: Vec::new(),
    }
}

/// The size of the features in NFD's NodeFeature.
pub fn json_bytes(report: &Report) -> Result<usize> {
    Ok(serde_json::to_vec(&FeaturesSpec::from(&report.features))?.len())
}

fn kind(kind: usize) -> Report {
    let rng = &mut Rng::with_seed(kind as u64);
    let (minor, family, sockets) = (kind % 12, 6 + kind % 2 * 19, 1 + kind % 2);
    let vendor = ["Intel", "AMD"][kind % 2];
    let model = format!("vendor_id={vendor} family={family} id={}", 85 + kind);
    let version = format!("full=6.{minor}.0-{kind}-generic major=6 minor={minor} revision=0");
    let system = "ID=ubuntu VERSION_ID=24.04 VERSION_ID.major=24 VERSION_ID.minor=04";
    let dmi = format!(
        "bios_date=01/31/2025 bios_vendor=Example bios_version=2.{kind} board_name=B{kind} \
         board_vendor=Example board_version=A01 chassis_type=23 chassis_vendor=Example \
         product_family=Rack product_name=R{kind} product_sku=SKU{kind} sys_vendor=Example"
    );
    let topology = format!("hardware_multithreading=true socket_count={sockets}");
    let numa = format!("is_numa={} node_count={sockets}", sockets > 1);

    let mut cpuid = words(rng, 70, 4..9);
    cpuid.extend(["AESNI", "AVX2", "AVX512F", "SHA"].map(String::from));
    let mut config = pairs("NO_HZ=y NUMA=y PREEMPT=y VFIO=m BPF_JIT=y CGROUP_BPF=y HZ=250");
    let options = words(rng, 3400, 8..28).into_iter();
    config.extend(options.map(|option| (option, ["y", "m"][rng.usize(..2)].into())));
    let mut loaded = words(rng, 150, 5..16);
    loaded.extend(["ib_uverbs", "nvme", "overlay", "vfio_pci"].map(String::from));
    let mut enabled = words(rng, 250, 5..16);
    enabled.extend(loaded.clone());

    let pci = |class: &str, vendor: &str, device: &str| {
        format!(
            "class={class} vendor={vendor} device={device} subsystem_vendor=1028 subsystem_device=0a6b"
        )
    };
    let mut devices: Vec<_> = (0..40).map(|_| pci("0880", "8086", &hex(rng, 4))).collect();
    devices.extend(vec![pci("0302", "10de", "2330"); kind % 3 * 4]);
    devices.extend(vec![pci("0200", "15b3", "101d") + " sriov_totalvfs=8"; 2]);
    let nic = |n| format!("name=eth{n} operstate=up speed=100000 mtu=9000 sriov_totalvfs=8");
    let disk = |n| format!("name=nvme{n}n1 dax=0 rotational=0 nr_zones=0 zoned=none");

    let mut labels = Attributes::new();
    for (prefix, text) in [
        ("cpu-model", &*model),
        ("kernel-version", &version),
        ("system-os_release", system),
    ] {
        let named = pairs(text).into_iter();
        labels.extend(named.map(|(key, value)| (label(&format!("{prefix}.{key}")), value)));
    }
    let flags = cpuid.iter().take(LABELS - labels.len());
    labels.extend(flags.map(|flag| (label(&format!("cpu-cpuid.{flag}")), "true".into())));

    let sets = [
        ("cpu.cpuid", FeatureSet::of_flags(cpuid)),
        ("cpu.model", attributes(&model)),
        ("cpu.topology", attributes(&topology)),
        ("cpu.cstate", attributes("enabled=true")),
        ("cpu.pstate", attributes("status=active turbo=true")),
        ("cpu.rdt", attributes("RDTMON=true RDTL3CA=true")),
        ("cpu.security", attributes("")),
        ("cpu.sst", attributes("")),
        ("cpu.coprocessor", attributes("")),
        ("kernel.version", attributes(&version)),
        ("kernel.config", FeatureSet::of_attributes(config)),
        ("kernel.loadedmodule", FeatureSet::of_flags(loaded)),
        ("kernel.enabledmodule", FeatureSet::of_flags(enabled)),
        ("kernel.selinux", attributes("enabled=false")),
        ("kernel.kvm", attributes("enabled=true")),
        ("local.label", attributes("")),
        ("local.feature", attributes("")),
        ("memory.numa", attributes(&numa)),
        ("memory.swap", attributes("enabled=false")),
        (
            "memory.hugepages",
            attributes("enabled=true hugepages-2Mi=512"),
        ),
        ("memory.nv", instances([])),
        ("network.device", instances((0..2).map(nic))),
        ("pci.device", instances(devices)),
        ("storage.block", instances((0..=kind % 4).map(disk))),
        ("system.osrelease", attributes(system)),
        ("system.dmiid", attributes(&dmi)),
    ];
    let sets = sets.map(|(name, set)| (name.to_owned(), set.into()));
    Report {
        holds: Vec::new(),
        features: Features::from_iter(sets),
        origins: origins_of(&labels),
        labels,
        warnings: Vec::new(),
    }
}

/// As a kubelet registers it.
pub fn node(index: usize) -> Value {
    let (name, rng) = (name(index), &mut Rng::with_seed(index as u64));
    let image = |number| {
        let repository = format!("registry.example.com/team/image-{number}");
        let names = [
            format!("{repository}@sha256:{}", hex(rng, 64)),
            repository + ":v1.2.3",
        ];
        json!({"names": names, "sizeBytes": 123_456_789})
    };
    let images: Vec<_> = (0..23).map(image).collect();
    let conditions = CONDITIONS.map(|condition| {
        json!({
            "type": condition,
            "status": if condition == "Ready" { "True" } else { "False" },
            "reason": format!("KubeletReports{condition}"),
            "message": "the kubelet has nothing to complain of",
            "lastHeartbeatTime": "2025-01-31T12:00:00Z",
            "lastTransitionTime": "2025-01-31T12:00:00Z",
        })
    });
    let resources = pairs("cpu=96 memory=791234560Ki ephemeral-storage=936Gi pods=110");
    let address = format!("10.{}.{}.{}", index >> 16, index >> 8 & 255, index & 255);
    json!({
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/arch": "amd64",
                "kubernetes.io/os": "linux",
                "kubernetes.io/hostname": name,
                "node.kubernetes.io/instance-type": format!("kind-{}", index % KINDS),
                "topology.kubernetes.io/region": "region-1",
                "topology.kubernetes.io/zone": format!("region-1-{}", index % 3),
            },
            "annotations": {
                "node.alpha.kubernetes.io/ttl": "0",
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        },
        "spec": {"providerID": format!("example://{}", hex(rng, 17))},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": conditions,
            "addresses": [
                {"type": "InternalIP", "address": address},
                {"type": "Hostname", "address": name},
            ],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            "nodeInfo": {
                "machineID": hex(rng, 32),
                "systemUUID": hex(rng, 32),
                "bootID": hex(rng, 32),
                "kernelVersion": "6.8.0-generic",
                "osImage": "Ubuntu 24.04 LTS",
                "containerRuntimeVersion": "containerd://2.0.0",
                "kubeletVersion": "v1.34.0",
                "operatingSystem": "linux",
                "architecture": "amd64",
            },
            "images": images,
        },
    })
}

/// Each label is from the source that its name begins with.
fn origins_of(labels: &Attributes) -> Option<Arc<FeatureSet>> {
    let origin = |(key, value): (&String, &String)| {
        let source = key.split(['/', '-']).nth(1).unwrap_or_default();
        Origin {
            source: format!("source {source}"),
            key: key.clone(),
            value: Some(value.clone()),
            setback: None,
        }
    };
    origins::pack(&labels.iter().map(origin).collect::<Vec<_>>(), labels).map(Arc::new)
}

fn label(name: &str) -> String {
    format!("feature.node.kubernetes.io/{name}")
}

/// From `key=value key=value`.
fn pairs(text: &str) -> Attributes {
    let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

fn attributes(text: &str) -> FeatureSet {
    FeatureSet::of_attributes(pairs(text))
}

fn instances(all: impl IntoIterator<Item = String>) -> FeatureSet {
    FeatureSet::of_instances(all.into_iter().map(|text| pairs(&text)).collect())
}

fn words(rng: &mut Rng, count: usize, lengths: std::ops::Range<usize>) -> BTreeSet<String> {
    let word = || {
        (0..rng.usize(lengths.clone()))
            .map(|_| rng.uppercase())
            .collect()
    };
    repeat_with(word).take(count).collect()
}

fn hex(rng: &mut Rng, digits: usize) -> String {
    repeat_with(|| rng.digit(16)).take(digits).collect()
}
