use std::sync::Arc;

use super::{
    outliers::{count_lacking_hardware, outliers},
    query::query,
    *,
};
use crate::{api::v1, features::Attributes};

/// From words such as `a=1`.
fn attributes(words: &str) -> Attributes {
    let pair = |word: &str| {
        word.split_once('=')
            .map(|(name, value)| (name.into(), value.into()))
    };
    words.split_whitespace().filter_map(pair).collect()
}

fn devices(groups: &[(usize, &str)]) -> FeatureSet {
    FeatureSet::of_instances(
        groups
            .iter()
            .flat_map(|&(count, words)| vec![attributes(words); count])
            .collect(),
    )
}

const NIC: &str = "class=0207 vendor=15b3 device=1021";
const DISK: &str = "class=0108 vendor=1d0f device=8061";
const GPU: &str = "product=H100 health=healthy";
const PORT: &str = "state=ACTIVE rate=400";

/// 60 GPU nodes `gpu-NN` and 20 others `cpu-NN`, which differ in all that does so by nature.
fn fleet(seed: u64) -> Vec<FleetNode> {
    let mut random = fastrand::Rng::with_seed(seed);
    let names = (0..20)
        .map(|it| ("cpu", it))
        .chain((0..60).map(|it| ("gpu", it)));
    let node = |(pool, number)| {
        let (name, mut features) = (format!("{pool}-{number:02}"), Features::default());
        let adapters = if pool == "gpu" { 8 } else { 0 };
        for (set, words) in [
            ("kernel.version", "full=6.1.0-18 major=6 minor=1".into()),
            ("system.name", format!("nodename={name}")),
            (
                "system.dmiid",
                format!(
                    "product_name={pool} bios_version=1.0 board_asset_tag={}",
                    number / 2
                ),
            ),
            (
                "memory.info",
                format!("total_mib={}", 2_000_000 + random.u32(..3000)),
            ),
            ("local.feature", format!("position={number}")),
        ] {
            features.insert(set, FeatureSet::of_attributes(attributes(&words)));
        }
        features.insert(
            "pci.device",
            devices(&[(adapters, NIC), (random.usize(1..5), DISK)]),
        );
        features.insert(
            "network.virtual",
            devices(&[(random.usize(..30), "name=veth")]),
        );
        features.insert(
            "kernel.loadedmodule",
            FeatureSet::of_flags([format!("m{}", random.u8(..9))].into()),
        );
        if pool == "gpu" {
            features.insert("nvidia.gpu", devices(&[(8, GPU)]));
            features.insert(
                "rdma.port",
                devices(&[(8, PORT), (random.usize(..3), "virtual_function=true")]),
            );
        }
        let labels = attributes(&format!(
            "rack={} nvidia.com/cuda.driver-version.full=550.1",
            number % 2
        ))
        .into();
        FleetNode {
            name,
            view: Arc::new(NodeView {
                labels,
                ..NodeView::default()
            }),
            features: Some(features),
            has_worker: true,
        }
    };
    names.map(node).collect()
}

fn set(fleet: &mut [FleetNode], name: &str, set: &str, state: impl Into<SetState>) {
    let node = fleet.iter_mut().find(|it| it.name == name).unwrap();
    node.features.as_mut().unwrap().insert(set, state);
}

fn with_oddities(seed: u64) -> Vec<FleetNode> {
    let mut fleet = fleet(seed);
    let of = |words| FeatureSet::of_attributes(attributes(words));
    set(&mut fleet, "gpu-01", "pci.device", devices(&[(7, NIC)]));
    set(&mut fleet, "gpu-01", "rdma.port", devices(&[(7, PORT)]));
    set(
        &mut fleet,
        "gpu-10",
        "pci.device",
        devices(&[(8, "class=0207 vendor=15b3 device=1023")]),
    );
    set(&mut fleet, "gpu-02", "nvidia.gpu", SetState::Absent);
    set(
        &mut fleet,
        "gpu-03",
        "rdma.port",
        devices(&[(7, PORT), (1, "state=ACTIVE rate=200")]),
    );
    set(&mut fleet, "gpu-04", "memory.info", of("total_mib=1900000"));
    set(
        &mut fleet,
        "cpu-05",
        "system.dmiid",
        of("product_name=cpu bios_version=0.9"),
    );
    for number in 30..55 {
        set(
            &mut fleet,
            &format!("gpu-{number}"),
            "kernel.version",
            of("full=6.8.0-1 major=6 minor=8"),
        );
    }
    let labels = attributes("nvidia.com/cuda.driver-version.full=535.2").into();
    fleet[26].view = Arc::new(NodeView {
        labels,
        ..NodeView::default()
    });
    // None of these three lacks anything.
    set(
        &mut fleet,
        "gpu-07",
        "nvidia.gpu",
        SetState::Unknown("no driver".into()),
    );
    set(&mut fleet, "gpu-08", "nvidia.gpu", SetState::Absent);
    (fleet[28].has_worker, fleet[29].features) = (false, None);
    fleet
}

#[test]
fn outliers_are_the_planted_oddities_and_nothing_else() {
    for seed in 0..8 {
        assert_eq!(outliers(&fleet(seed), "").unwrap().outliers, []);
        let fleet = with_oddities(seed);
        let found = outliers(&fleet, "").unwrap();
        let line = |it: &v1::Outlier| {
            let differences: Vec<_> = it
                .differences
                .iter()
                .map(|it| format!("{} is {}", it.feature, it.value))
                .collect();
            let nodes = it.nodes.as_ref().unwrap();
            format!(
                "{} {} {}: {}",
                nodes.names[0],
                nodes.count,
                it.lacks_hardware,
                differences.join("; ")
            )
        };
        let expected = [
            "gpu-01 1 true: pci.device class 0207 is 7; rdma.port is 7",
            "gpu-02 1 true: nvidia.gpu is 0",
            "cpu-05 1 false: system.dmiid.bios_version is 0.9",
            "gpu-03 1 false: rdma.port.rate is 1 × 200, 7 × 400",
            "gpu-04 1 false: memory.info.total_mib is 1900000",
            "gpu-06 1 false: nvidia.com/cuda.driver-version.full is 535.2",
            "gpu-10 1 false: pci.device class 0207 models is 8 × 15b3_1023",
            "gpu-30 25 false: kernel.version.full is 6.8.0-1; kernel.version.minor is 8",
        ];
        assert_eq!(
            found.outliers.iter().map(line).collect::<Vec<_>>(),
            expected
        );
        assert_eq!(
            [found.unknown, found.silent].map(|it| it.unwrap().names),
            [["gpu-07"], ["gpu-09"]]
        );
        assert_eq!(
            (found.nodes, found.pools, count_lacking_hardware(&fleet)),
            (79, 2, 2)
        );
    }
}

#[test]
fn a_pool_that_is_exactly_half_upgraded_is_one_line() {
    let mut fleet = fleet(0);
    for number in 10..20 {
        let older = FeatureSet::of_attributes(attributes("full=5.15.0 major=5 minor=15"));
        set(
            &mut fleet,
            &format!("cpu-{number}"),
            "kernel.version",
            older,
        );
    }
    let found = outliers(&fleet, "").unwrap().outliers;
    let sizes: Vec<_> = found.iter().map(|it| it.differences.len()).collect();
    assert_eq!(sizes, [3]);
}

#[test]
fn in_a_pool_with_no_usual_count_a_node_lacks_devices_if_most_others_have_more() {
    for counts in [&[8, 7, 6][..], &[8, 8, 7, 6]] {
        let mut fleet = fleet(0);
        fleet.truncate(counts.len());
        for (node, &count) in fleet.iter_mut().zip(counts) {
            (node.features.as_mut().unwrap()).insert("nvidia.gpu", devices(&[(count, GPU)]));
        }
        let found = outliers(&fleet, "").unwrap().outliers;
        let values: Vec<_> = found.iter().map(|it| &it.differences[0].value).collect();
        assert_eq!(values, ["6"]);
        assert_eq!(count_lacking_hardware(&fleet), 1);
    }
}

#[test]
fn pools_follow_a_label_and_one_of_two_nodes_is_not_judged() {
    let fleet = with_oddities(0);
    let by_rack = outliers(&fleet, "rack").unwrap();
    assert_eq!(
        (by_rack.pools, by_rack.alone.unwrap().names),
        (2, vec!["gpu-06".to_owned()])
    );
    let error = outliers(&fleet, "rak").unwrap_err();
    assert!(error.message().contains("did you mean rack?"), "{error}");
    assert_eq!(outliers(&fleet[20..22], "").unwrap().outliers, []);
}

#[test]
fn a_query_groups_nodes_and_counts_those_it_cannot_tell_apart() {
    let fleet = with_oddities(0);
    let ask = |target: &str, conditions: &[&str]| {
        let conditions = conditions.iter().map(|&it| it.into()).collect();
        let reply = query(
            &fleet,
            &v1::QueryRequest {
                target: target.into(),
                conditions,
                selector: String::new(),
            },
        );
        reply.map_or_else(
            |error| error.message().to_owned(),
            |reply| {
                let groups = reply
                    .groups
                    .iter()
                    .map(|it| format!("{}:{} ", it.value, it.nodes.as_ref().unwrap().count));
                format!(
                    "{}{:?}",
                    groups.collect::<String>(),
                    [reply.without, reply.unknown, reply.silent].map(|it| it.unwrap().count)
                )
            },
        )
    };
    for (target, conditions, expected) in [
        (
            "kernel.version.full",
            &[][..],
            "6.1.0-18:54 6.8.0-1:25 [0, 0, 1]",
        ),
        (
            "kernel.version",
            &["minor>1"],
            "full=6.8.0-1:25 major=6:25 minor=8:25 [54, 0, 1]",
        ),
        ("pci.device", &["vendor=15b3"], "8:58 0:20 7:1 [0, 0, 1]"),
        ("nvidia.gpu.product", &[], "H100:56 [22, 1, 1]"),
        ("rdma.port.rate", &["rate<400"], "200:1 [78, 0, 1]"),
        ("rdma.port", &["state>1"], "[20, 59, 1]"),
        ("cpu.sst", &[], "[79, 0, 1]"),
    ] {
        assert_eq!(ask(target, conditions), expected);
    }
    for (target, conditions, hint) in [
        (
            "kernel.verison.full",
            &[][..],
            "did you mean kernel.version?",
        ),
        ("kernel.version.ful", &[], "did you mean full?"),
        ("pci.device", &["vendr=15b3"], "did you mean vendor?"),
    ] {
        assert!(
            ask(target, conditions).contains(hint),
            "{}",
            ask(target, conditions)
        );
    }
}
