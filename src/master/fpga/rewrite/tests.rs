use proptest::{collection, prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::master::{
    cache::WatchUpdate,
    fpga::mappings::{
        MappingKind, Mappings,
        tests::{function, key, region},
    },
};

const A10: &str = "aaaaaaaa";
const S10: &str = "bbbbbbbb";
const NLB0: &str = "00000000";
const NLB3: &str = "33333333";
const REAL_AF: &str = "af-aaa.000.qqqqqgAAAAA";
const REAL_A10: &str = "region-aaaaaaaa";
const REAL_S10: &str = "region-bbbbbbbb";

fn mappings() -> Mappings {
    let functions = [
        ("ready", function(1, "af", A10, NLB0)),
        ("ready-too", function(1, "af", A10, NLB0)),
        ("nlb0", function(1, "region", A10, NLB0)),
        ("nlb3", function(1, "region", A10, NLB3)),
        ("s10-nlb0", function(1, "region", S10, NLB0)),
        (REAL_S10, function(1, "af", A10, NLB0)),
        ("odd", function(1, "afx", A10, NLB0)),
    ];
    let mappings = Mappings::default();
    let functions = functions.map(|(name, entry)| (key(name), entry));
    mappings.apply(
        MappingKind::Function,
        WatchUpdate::Replace(functions.into()),
    );
    mappings.apply(
        MappingKind::Region,
        WatchUpdate::Put(key("devel"), region(1, A10)),
    );
    mappings
}

fn resources(counts: &[(&str, &str)]) -> Value {
    let named = |&(name, count): &(&str, &str)| (format!("{RESOURCE_PREFIX}{name}"), json!(count));
    let mut all: Value = counts.iter().map(named).collect();
    all["cpu"] = "1".into();
    json!({"limits": all, "requests": all})
}

fn env(variables: &[(&str, &str)]) -> Value {
    let variable = |(name, value): &(&str, &str)| json!({"name": name, "value": value});
    variables.iter().map(variable).collect()
}

fn pod(container: &Value) -> Value {
    json!({"spec": {"containers": [container]}})
}

fn operations(pod: &Value) -> Result<Vec<PatchOperation>, String> {
    let pod = Pod::deserialize(pod).unwrap();
    let rewritten = mappings().with("team", |aliases| rewrite(&pod, aliases));
    rewritten.map_err(|denial| denial.to_string())
}

/// Returns the pod as it would be stored, after checking that a second pass changes nothing.
fn admit(mut pod: Value) -> Result<Value, String> {
    let first = operations(&pod)?;
    json_patch::patch(&mut pod, &first).unwrap();
    assert_eq!(operations(&pod), Ok(Vec::new()), "{pod}");
    Ok(pod)
}

fn container(counts: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<Value, String> {
    let written = json!({"name": "c", "resources": resources(counts), "env": env(variables)});
    Ok(admit(pod(&written))?["spec"]["containers"][0].take())
}

#[test]
fn aliases_and_real_names_mix_and_add_up() {
    let got = container(
        &[("ready", "1"), ("ready-too", "2000m"), (REAL_AF, "4")],
        &[],
    )
    .unwrap();
    assert_eq!(got["resources"], resources(&[(REAL_AF, "7")]));
    assert_eq!(got["env"], json!([]));
    let got = container(&[("devel", "1"), (REAL_A10, "1")], &[]).unwrap();
    assert_eq!(got["resources"], resources(&[(REAL_A10, "2")]));
}

#[test]
fn each_region_gets_a_pair_of_variables_and_the_users_keep_their_order_and_sources() {
    let own = [
        json!({"name": "Z", "value": "\"quoted\"\n"}),
        json!({"name": "FPGA_LOG", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}),
        json!({"name": "A", "value": "$(Z)"}),
    ];
    let planted = json!({"name": "FPGA_AFU_1", "value": "ffffffff"});
    let written = json!({
        "name": "c",
        "resources": resources(&[("nlb3", "2"), ("s10-nlb0", "1")]),
        "env": [planted, own[0], planted, own[1], {"name": "FPGA_REGIONS"}, own[2]],
    });
    let got = admit(pod(&written)).unwrap()["spec"]["containers"][0].take();
    assert_eq!(
        got["resources"],
        resources(&[(REAL_A10, "2"), (REAL_S10, "1")])
    );
    let (kept, added) = got["env"].as_array().unwrap().split_at(3);
    assert_eq!(kept, own);
    let pairs = [
        ("FPGA_REGION_1", A10),
        ("FPGA_AFU_1", NLB3),
        ("FPGA_REGION_2", A10),
        ("FPGA_AFU_2", NLB3),
        ("FPGA_REGION_3", S10),
        ("FPGA_AFU_3", NLB0),
    ];
    assert_eq!(json!(added), env(&pairs));
}

#[test]
fn init_containers_are_rewritten_and_each_container_counts_from_one() {
    let written = json!({"name": "c", "resources": {"limits": {"fpga.intel.com/nlb0": 1}}});
    let bystander = json!({"name": "b", "env": env(&[("FPGA_AFU_1", NLB3), ("A", "b")])});
    let spec = json!({"initContainers": [written], "containers": [bystander, written]});
    let real = json!({"fpga.intel.com/region-aaaaaaaa": "1"});
    let expected = json!({
        "name": "c",
        "resources": {"limits": real, "requests": real},
        "env": env(&[("FPGA_REGION_1", A10), ("FPGA_AFU_1", NLB0)]),
    });
    let bystander = json!({"name": "b", "env": env(&[("A", "b")])});
    assert_eq!(
        admit(json!({"spec": spec})).unwrap()["spec"],
        json!({"initContainers": [expected], "containers": [bystander, expected]})
    );
}

#[test]
fn a_users_variables_gain_nothing_that_an_alias_would_not_give() {
    let pair = |afu| [("FPGA_REGION_1", A10), ("FPGA_AFU_1", afu)];
    for (asked, afu) in [
        (&[("ready", "1")][..], NLB0),
        (&[("devel", "1")], NLB0),
        (&[("devel", "1"), (REAL_A10, "1")], NLB0),
        (&[(REAL_A10, "1")], "ffffffff"),
        (&[(REAL_A10, "0"), (REAL_S10, "1")], NLB0),
    ] {
        let got = container(asked, &pair(afu)).unwrap();
        assert_eq!(got["env"], json!([]), "{asked:?}");
    }
    let got = container(&[("nlb3", "1")], &pair(NLB0)).unwrap();
    assert_eq!(got["env"], env(&pair(NLB3)));

    let from_elsewhere = json!({"name": "FPGA_AFU_1", "value": NLB0, "valueFrom": {}});
    let mut written = container(&[("nlb0", "1")], &[]).unwrap();
    written["env"][1] = from_elsewhere;
    let got = admit(pod(&written)).unwrap();
    assert_eq!(got["spec"]["containers"][0]["env"], json!([]));
}

#[test]
fn a_second_pass_keeps_its_work_when_another_webhook_has_added_to_the_pod() {
    let mut got = container(&[("nlb3", "1")], &[]).unwrap();
    let variables = got["env"].as_array_mut().unwrap();
    variables.push(json!({"name": "LATER"}));
    assert_eq!(operations(&pod(&got)), Ok(Vec::new()));

    got["resources"]["limits"]["fpga.intel.com/nlb0"] = "1".into();
    let got = admit(pod(&got)).unwrap()["spec"]["containers"][0].take();
    assert_eq!(got["resources"], resources(&[(REAL_A10, "2")]));
    let variables = got["env"].as_array().unwrap().iter();
    let values: Vec<_> = variables.filter_map(|it| it["value"].as_str()).collect();
    assert_eq!(values, [A10, NLB3, A10, NLB0]);
}

#[test]
fn a_pod_without_an_fpga_is_left_alone() {
    let limits = json!({"limits": {"fpga.intel.com.example/nlb0": "1"}});
    let written = json!({"name": "c", "resources": limits, "env": env(&[("FPGA_AFU_1", NLB0)])});
    assert_eq!(operations(&pod(&written)), Ok(Vec::new()));
}

#[test]
fn a_denial_names_the_container_and_the_resource() {
    for (asked, words) in [
        (
            &[("x\n", "1")][..],
            r#"no such resource: "fpga.intel.com/x\n""#,
        ),
        (
            &[("region-cccccccc", "1")],
            r#"no such resource: "fpga.intel.com/region-cccccccc""#,
        ),
        (
            &[("odd", "1")],
            r#""fpga.intel.com/odd"; its mapping has the mode "afx""#,
        ),
        (
            &[("nlb0", "500m")],
            r#""fpga.intel.com/nlb0" must be a whole number, not "500m""#,
        ),
        (
            &[("nlb0", "-1")],
            r#""fpga.intel.com/nlb0" must be a whole number, not "-1""#,
        ),
        (
            &[("nlb0", "1E")],
            r#""fpga.intel.com/nlb0", the pod passes the limit"#,
        ),
        (
            &[("nlb0", "1000"), ("nlb3", "25")],
            r#""fpga.intel.com/nlb3", the pod passes"#,
        ),
        (
            &[("nlb0", "1"), ("ready", "1")],
            r#""fpga.intel.com/nlb0" is in mode region and "fpga.intel.com/ready" in mode af"#,
        ),
        (&[("devel", "1"), ("nlb0", "1")], "in mode regiondevel and"),
        (
            &[("devel", "1"), (REAL_S10, "1")],
            "in mode regiondevel and",
        ),
        (&[(REAL_AF, "1"), (REAL_A10, "1")], "in mode af and"),
    ] {
        let denial = container(asked, &[]).unwrap_err();
        let is_named = denial.starts_with("container \"c\": ") && denial.contains(words);
        assert!(is_named, "{denial}");
    }
    for (limits, words) in [
        (json!({"fpga.intel.com/nlb0": "2"}), "must equal its limit"),
        (json!({}), "has no limit"),
    ] {
        let resources = json!({"requests": {"fpga.intel.com/nlb0": "1"}, "limits": limits});
        assert_eq!(
            admit(pod(&json!({"name": "c", "resources": resources}))).unwrap_err(),
            format!(r#"container "c": the request for "fpga.intel.com/nlb0" {words}"#)
        );
    }
    let huge = container(&[("nlb0", "1e30")], &[]).unwrap_err();
    assert!(huge.contains("passes the limit"), "{huge}");
    let flood = container(&[("nlb0", "1")], &vec![("FPGA_AFU", ""); MAX_VARIABLES + 1]);
    assert!(flood.unwrap_err().contains("over 2048 variables"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_rewrite_is_idempotent_and_programs_only_mapped_bitstreams(
        asked in collection::btree_map(
            select(&["ready", "nlb0", "nlb3", "s10-nlb0", "devel", REAL_A10, REAL_S10][..]),
            select(&["0", "1", "2"][..]),
            1..4,
        ),
        pairs in collection::vec((1..4_usize, select(&[A10, S10][..]), select(&[NLB0, NLB3][..])), 0..4),
    ) {
        let names: Vec<_> = pairs.iter().map(|&(n, ..)| variable_names(n)).collect();
        let variables: Vec<_> = (names.iter().zip(pairs))
            .flat_map(|(names, (_, interface, afu))| [(&*names[0], interface), (&*names[1], afu)])
            .collect();
        let Ok(got) = container(&Vec::from_iter(asked), &variables) else {
            return Ok(());
        };
        let pairs = got["env"].as_array().unwrap().chunks(2);
        let pairs: Vec<_> = pairs.map(|it| (&it[0]["value"], &it[1]["value"])).collect();
        prop_assert!(!pairs.contains(&(&json!(S10), &json!(NLB3))));
        for interface in [A10, S10] {
            let held = &got["resources"]["limits"][format!("{RESOURCE_PREFIX}region-{interface}")];
            let held: usize = held.as_str().unwrap_or("0").parse().unwrap();
            prop_assert!(pairs.iter().filter(|it| it.0 == interface).count() <= held);
        }
    }
}
