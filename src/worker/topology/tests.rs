use std::{collections::BTreeMap, fs};

use tempfile::TempDir;

use super::{fingerprint::fingerprint, *};
use crate::api::topology::TopologyContent;
use crate::worker::kubelet::{KubeletListing, api::*};

const GI: u64 = 1 << 30;

/// A folder that stands for `/sys/devices`.
struct Sysfs(TempDir);

impl Sysfs {
    fn new(files: &[(&str, &str)]) -> Self {
        let sysfs = Self(TempDir::new().unwrap());
        for (path, content) in files {
            sysfs.write(path, content);
        }
        sysfs
    }

    fn write(&self, path: &str, content: &str) {
        let path = self.0.path().join("sys/devices").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    }

    /// CPUs 0 to 3 are on node 0, and 4 to 7 on node 1. Each has 8 GiB.
    fn two_sockets() -> Self {
        Self::new(&[
            ("system/node/online", "0-1"),
            ("system/node/node0/cpulist", "0-3"),
            ("system/node/node0/distance", "10 21"),
            ("system/node/node0/meminfo", "Node 0 MemTotal: 8388608 kB"),
            ("system/node/node1/cpulist", "4-7"),
            ("system/node/node1/distance", "21 10"),
            ("system/node/node1/meminfo", "Node 1 MemTotal: 8388608 kB"),
        ])
    }

    fn zones(&self, listing: &KubeletListing) -> Vec<v1::Zone> {
        zones::zones(&machine::read(self.0.path()).unwrap(), listing, |_| false)
    }

    /// Capacity, allocatable and available, by `ZONE RESOURCE`.
    #[track_caller]
    fn gives(&self, listing: &KubeletListing, expected: &[(&str, [u64; 3])]) {
        let mut found = BTreeMap::new();
        for zone in self.zones(listing) {
            for (name, it) in zone.resources {
                let amounts = [it.capacity, it.allocatable, it.available];
                found.insert(format!("{} {name}", zone.id), amounts);
            }
        }
        let expected = expected.iter().map(|&(key, it)| (key.to_owned(), it));
        assert_eq!(found, expected.collect());
    }
}

fn on(nodes: &[i64]) -> TopologyInfo {
    TopologyInfo {
        nodes: nodes.iter().map(|&id| NumaNode { id }).collect(),
    }
}

fn gpus(ids: &[&str], nodes: &[i64]) -> ContainerDevices {
    ContainerDevices {
        resource_name: "a.io/gpu".into(),
        device_ids: ids.iter().map(|&id| id.into()).collect(),
        topology: (!nodes.is_empty()).then(|| on(nodes)),
    }
}

fn block(kind: &str, size: u64, nodes: &[i64]) -> ContainerMemory {
    ContainerMemory {
        memory_type: kind.into(),
        size,
        topology: Some(on(nodes)),
    }
}

fn pod<const N: usize>(fill: impl FnOnce(&mut [ContainerResources; N])) -> PodResources {
    let mut containers = std::array::from_fn(|_| ContainerResources::default());
    fill(&mut containers);
    PodResources {
        containers: containers.into(),
        ..PodResources::default()
    }
}

/// CPUs 0 and 4 are reserved.
fn static_cpus() -> KubeletListing {
    let mut listing = KubeletListing::default();
    listing.allocatable.cpu_ids = vec![7, 1, 2, 3, 5, 6];
    listing
}

#[test]
fn the_fingerprint_is_the_one_that_schedulers_compute() {
    let named = |(namespace, name): (&str, &str)| PodResources {
        namespace: namespace.into(),
        name: name.into(),
        ..PodResources::default()
    };
    let vector = ["ns1/n1", "ns1/n2", "ns2/n1", "ns3/n1", "ns3/n2"];
    let mut pods = vector.map(|it| named(it.split_once('/').unwrap()));
    assert_eq!(fingerprint(&pods).unwrap(), "pfp0v001b92008c14168b3a6");
    pods.reverse();
    assert_eq!(fingerprint(&pods).unwrap(), "pfp0v001b92008c14168b3a6");
    assert_eq!(fingerprint(&[]), None);
}

#[test]
fn only_the_pinned_cpus_of_a_mixed_pod_are_deducted_on_new_kubelets_and_old() {
    for shared_pool in [vec![], vec![0, 3, 4, 5, 6, 7]] {
        let mut listing = static_cpus();
        listing.pods.push(pod(|[pinned, other]| {
            pinned.cpu_ids = vec![1, 2, 99];
            other.cpu_ids = shared_pool;
        }));
        Sysfs::two_sockets().gives(&listing, &[("0 cpu", [4, 3, 1]), ("1 cpu", [4, 3, 3])]);
    }
}

#[test]
fn what_is_listed_twice_is_deducted_once() {
    let mut listing = static_cpus();
    listing.allocatable.memory = vec![block("memory", 7 * GI, &[0])];
    // It has finished, and its CPU has gone to the next.
    listing.pods.push(pod(|[done]| done.cpu_ids = vec![1]));
    listing.pods.push(PodResources {
        cpu_ids: vec![1, 2],
        memory: vec![block("memory", 3 * GI, &[0])],
        ..pod(|[it]| (it.cpu_ids, it.memory) = (vec![1], vec![block("memory", GI, &[0])]))
    });
    let expected = [
        ("0 cpu", [4, 3, 1]),
        ("0 memory", [8 * GI, 7 * GI, 4 * GI]),
        ("1 cpu", [4, 3, 3]),
    ];
    Sysfs::two_sockets().gives(&listing, &expected);
}

#[test]
fn a_held_device_on_two_nodes_is_free_in_neither() {
    let mut listing = KubeletListing::default();
    listing.allocatable.devices = vec![gpus(&["a", "b"], &[0]), gpus(&["a"], &[1])];
    let held = vec![gpus(&["a"], &[0]), gpus(&["a", "unhealthy"], &[1])];
    listing.pods.push(pod(|[it]| it.devices = held));
    let expected = [("0 a.io/gpu", [2, 2, 1]), ("1 a.io/gpu", [1, 1, 0])];
    Sysfs::two_sockets().gives(&listing, &expected);
}

#[test]
fn a_device_on_a_node_that_does_not_exist_is_skipped() {
    let mut listing = KubeletListing::default();
    let devices = [("a", &[0][..]), ("b", &[7]), ("c", &[-1]), ("d", &[])];
    listing.allocatable.devices = devices.map(|(id, nodes)| gpus(&[id], nodes)).into();
    listing.allocatable.memory = vec![block("memory", GI, &[7])];
    listing
        .pods
        .push(pod(|[it]| it.devices = vec![gpus(&["b"], &[7])]));
    let expected = [("0 a.io/gpu", [1, 1, 1]), ("1 cpu", [4, 0, 0])];
    Sysfs::two_sockets().gives(&listing, &expected);
}

#[test]
fn memory_drains_node_by_node_whatever_the_order_of_the_pods() {
    let mut listing = KubeletListing::default();
    listing.allocatable.memory = [0, 1].map(|id| block("memory", 7 * GI, &[id])).into();
    listing.pods = vec![
        pod(|[it]| it.memory = vec![block("memory", 9 * GI, &[0, 1])]),
        pod(|[it]| it.memory = vec![block("memory", GI, &[0])]),
    ];
    for _ in 0..2 {
        let expected = [
            ("0 memory", [8 * GI, 7 * GI, 0]),
            ("1 memory", [8 * GI, 7 * GI, 4 * GI]),
        ];
        Sysfs::two_sockets().gives(&listing, &expected);
        listing.pods.reverse();
    }
}

#[test]
fn nodes_with_gaps_in_their_ids_and_without_cpus_memory_or_huge_pages_are_right() {
    let pages = "system/node/node8/hugepages/hugepages";
    let sysfs = Sysfs::new(&[
        ("system/node/node0/cpulist", "0-1,4"),
        ("system/node/node0/distance", "10 40 80"),
        ("system/node/node0/meminfo", "Node 0 MemTotal:  0 kB"),
        ("system/node/node8/cpulist", ""),
        ("system/node/node8/distance", "40 10 80"),
        ("system/node/node8/meminfo", "Node 8 MemTotal: 8388608 kB"),
        (&format!("{pages}-2048kB/nr_hugepages"), "1024"),
        (&format!("{pages}-1048576kB/nr_hugepages"), "3"),
        ("system/node/node10/cpulist", "2"),
        ("system/node/node10/distance", "80 80 10"),
        ("system/node/node10/meminfo", "Node 10 MemTotal: 2097152 kB"),
    ]);
    let mut listing = KubeletListing::default();
    listing.allocatable.cpu_ids = vec![1, 2, 4];
    listing.allocatable.memory = vec![
        block("memory", 2 * GI, &[8]),
        block("hugepages-2Mi", GI, &[8]),
        block("hugepages-1Gi", GI, &[8]),
        block("memory", GI, &[10]),
    ];
    let expected = [
        ("0 cpu", [3, 2, 2]),
        ("8 memory", [8 * GI, 2 * GI, 2 * GI]),
        ("8 hugepages-2Mi", [2 * GI, GI, GI]),
        ("8 hugepages-1Gi", [3 * GI, GI, GI]),
        ("10 cpu", [1, 1, 1]),
        ("10 memory", [2 * GI, GI, GI]),
    ];
    sysfs.gives(&listing, &expected);

    let content = TopologyContent::from(&v1::Topology {
        zones: sysfs.zones(&listing),
        ..v1::Topology::default()
    });
    let costs = content.zones[1].costs.iter();
    let costs: Vec<_> = costs.map(|it| (it.name.as_str(), it.value)).collect();
    assert_eq!(content.zones[1].name, "node-8");
    assert_eq!(costs, [("node-0", 40), ("node-8", 10), ("node-10", 80)]);
}

#[test]
fn a_kernel_without_numa_has_one_zone() {
    let sysfs = Sysfs::new(&[("system/cpu/online", "0-7"), ("cpu_atom/cpus", "4-7")]);
    sysfs.gives(&static_cpus(), &[("0 cpu", [8, 6, 6])]);
    let kinds = machine::read(sysfs.0.path()).unwrap().core_kinds;
    assert_eq!(kinds, [("cpu_atom".into(), "4-7".into())].into());
}

#[test]
fn a_garbled_file_in_sysfs_is_named() {
    for (file, content) in [
        ("cpulist", "0-99999999999"),
        ("distance", "near"),
        ("meminfo", "Node 0 MemFree: 1 kB"),
        ("hugepages/hugepages-2048kB/nr_hugepages", "-1"),
    ] {
        let sysfs = Sysfs::two_sockets();
        sysfs.write(&format!("system/node/node1/{file}"), content);
        let error = machine::read(sysfs.0.path()).unwrap_err().to_string();
        assert!(error.contains(&format!("node1/{file}")), "{error}");
    }
}

fn load(path: PathBuf) -> TopologyConfig {
    let loaded = config_file::load(&ConfigSource::new(Some(path), "")).unwrap();
    assert_eq!(loaded.warnings, [""; 0]);
    loaded.value
}

#[test]
fn the_example_config_is_the_default() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/config/topology.yaml");
    assert_eq!(load(path.into()), TopologyConfig::default());
}

#[test]
fn what_is_excluded_for_this_node_or_for_all_is_left_out_even_while_held() {
    let sysfs = Sysfs::two_sockets();
    let file = "excludeList:\n  n0: [cpu]\n  n1: [memory]\n  '*': [a.io/gpu]\n  n2:";
    sysfs.write("config", file);
    let config = load(sysfs.0.path().join("sys/devices/config"));
    let mut listing = KubeletListing::default();
    listing.allocatable.cpu_ids = vec![1];
    listing.allocatable.devices = vec![gpus(&["a"], &[0])];
    listing.allocatable.memory = vec![block("memory", GI, &[0])];
    let held = (vec![1], vec![gpus(&["a"], &[0])]);
    listing
        .pods
        .push(pod(|[it]| (it.cpu_ids, it.devices) = held));

    let machine = machine::read(sysfs.0.path()).unwrap();
    let zones = zones::zones(&machine, &listing, |it| config.excludes("n0", it));
    let names: Vec<_> = zones.iter().flat_map(|it| it.resources.keys()).collect();
    assert_eq!(names, ["memory"]);
}

#[test]
fn policy_and_scope_are_read_from_a_file_or_from_configz() {
    let read = |text: &str| {
        let attributes = policy::parse("f", text.as_bytes());
        attributes.map(|it| it.into_values().collect::<Vec<_>>().join(" "))
    };
    let file = "kind: KubeletConfiguration\nmaxPods: 9\n";
    assert_eq!(read(file).unwrap(), "none container");
    let scoped = format!("{file}topologyManagerPolicy: restricted\ntopologyManagerScope: pod");
    assert_eq!(read(&scoped).unwrap(), "restricted pod");
    let configz = r#"{"kubeletconfig": {"topologyManagerPolicy": "best-effort"}}"#;
    assert_eq!(read(configz).unwrap(), "best-effort container");
    for bad in ["", "kind: Config", "[", "ok", "topologyManagerPolicy: a b"] {
        assert!(read(bad).unwrap_err().starts_with("f:"), "{bad}");
    }
}
