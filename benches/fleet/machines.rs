//! Synthetic machines of realistic size: their workers' reports, and their Nodes. They are the same
//! on every run.

use std::{collections::BTreeSet, iter::repeat_with};

use fastrand::Rng;
use nodemark::bench::{MachineReport, Pairs, SetContent};
use serde_json::{Value, json};

const KINDS: usize = 20;
const LABELS: usize = 70;
pub const CONDITIONS: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"];

/// The name of a node. Names sort in the order of `index`.
pub fn name(index: usize) -> String {
    format!("node-{index:06}.compute.internal")
}

/// A report for each node. Machines of one kind differ in their name, their serial numbers and the
/// names of their pods' interfaces.
pub fn reports(nodes: usize) -> Vec<MachineReport> {
    let kinds: Vec<_> = (0..KINDS).map(kind).collect();
    let report = |index: usize| {
        let mut report = kinds[index % KINDS].clone();
        let rng = &mut Rng::with_seed(index as u64);
        let tag = pairs(&format!("board_asset_tag={}", hex(rng, 16)));
        report.add_attributes(|set| set == "system.dmiid", &tag);
        let usb = format!("class=08 vendor=0781 device=5583 serial={}", hex(rng, 20));
        let veth = || format!("name=veth{} operstate=up speed=10000 mtu=1450", hex(rng, 8));

        report.insert(
            "system.name",
            attributes(&format!("nodename={}", name(index))),
        );

        report.insert("usb.device", instances([usb]));
        report.insert("network.virtual", instances(repeat_with(veth).take(4)));
        report
    };
    (0..nodes).map(report).collect()
}

/// A copy of `report` with a unique entry in every set and among its labels, so that it shares none
/// with another node.
pub fn unshared(index: usize, report: &MachineReport) -> MachineReport {
    let mut report = report.clone();
    report.add_attributes(|_| true, &pairs(&format!("serial={index}")));
    report.add_labels([(label(&format!("serial-{index}")), "true".into())].into());
    report
}

fn kind(kind: usize) -> MachineReport {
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

    let mut labels = Pairs::new();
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
        ("cpu.cpuid", SetContent::Flags(cpuid)),
        ("cpu.model", attributes(&model)),
        ("cpu.topology", attributes(&topology)),
        ("cpu.cstate", attributes("enabled=true")),
        ("cpu.pstate", attributes("status=active turbo=true")),
        ("cpu.rdt", attributes("RDTMON=true RDTL3CA=true")),
        ("cpu.security", attributes("")),
        ("cpu.sst", attributes("")),
        ("cpu.coprocessor", attributes("")),
        ("kernel.version", attributes(&version)),
        ("kernel.config", SetContent::Attributes(config)),
        ("kernel.loadedmodule", SetContent::Flags(loaded)),
        ("kernel.enabledmodule", SetContent::Flags(enabled)),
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
    let mut report = MachineReport::default();
    for (name, set) in sets {
        report.insert(name, set);
    }
    report.add_labels(labels);
    report
}

/// A Node as a kubelet registers it.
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

fn label(name: &str) -> String {
    format!("feature.node.kubernetes.io/{name}")
}

/// Parses `key=value key=value`.
fn pairs(text: &str) -> Pairs {
    let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

fn attributes(text: &str) -> SetContent {
    SetContent::Attributes(pairs(text))
}

fn instances(all: impl IntoIterator<Item = String>) -> SetContent {
    SetContent::Instances(all.into_iter().map(|text| pairs(&text)).collect())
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
