use std::{env, fs, path::Path};

use k8s_openapi::Resource as _;
use schemars::{
    Schema,
    generate::SchemaSettings,
    transform::{RecursiveTransform, Transform},
};
use serde_json::{Value, json};

use super::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn without(keys: &[&str], schema: Value) -> Value {
    let mut schema = Schema::try_from(schema).unwrap();
    RecursiveTransform(|part: &mut Schema| keys.iter().for_each(|key| drop(part.remove(*key))))
        .transform(&mut schema);
    schema.to_value()
}

fn generated() -> Value {
    type TopologyObject = NodeResourceTopology;
    let settings = SchemaSettings::openapi3().with(|it| it.inline_subschemas = true);
    let schema = settings
        .into_generator()
        .into_root_schema_for::<TopologyContent>();
    let current = without(&["$schema", "title", "default"], schema.to_value());
    // Older schedulers still ask for this version.
    let mut older = current.clone();
    let properties = older["properties"].as_object_mut().unwrap();
    properties.remove("attributes");
    older["required"] = json!(["topologyPolicies", "zones"]);
    let version = |name, schema| json!({"name": name, "served": true, "storage": name == TopologyObject::VERSION, "schema": {"openAPIV3Schema": schema}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{}", TopologyObject::URL_PATH_SEGMENT, TopologyObject::GROUP),
            // The API server wants this of every group under k8s.io.
            "annotations": {"api-approved.kubernetes.io": "https://github.com/kubernetes/enhancements/pull/1870"},
        },
        "spec": {
            "group": TopologyObject::GROUP,
            "scope": "Cluster",
            "names": {
                "kind": TopologyObject::KIND,
                "listKind": format!("{}List", TopologyObject::KIND),
                "plural": TopologyObject::URL_PATH_SEGMENT,
                "singular": TopologyObject::KIND.to_lowercase(),
                "shortNames": ["node-res-topo"],
            },
            "versions": [version("v1alpha1", older), version(TopologyObject::VERSION, current)],
        },
    })
}

#[test]
fn the_crd_in_deploy_is_not_stale() {
    let path = format!("{ROOT}/deploy/crds/noderesourcetopologies.yaml");
    let command = "NODEMARK_UPDATE_CRDS=1 cargo test --lib api::topology";
    let yaml = serde_saphyr::to_string(&generated()).unwrap();
    let wanted = format!("# Generated from src/api/topology by: {command}\n{yaml}");
    if env::var_os("NODEMARK_UPDATE_CRDS").is_some() {
        fs::write(&path, &wanted).unwrap();
    }
    let saved = fs::read_to_string(&path).unwrap();
    assert!(saved == wanted, "{path} is stale; run: {command}");
}

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn the_crd_accepts_and_keeps_exactly_what_the_schedulers_own_does() {
    let cases = env::var_os("NODEMARK_CASES").expect("NODEMARK_CASES is not set");
    let theirs = fs::read_to_string(Path::new(ROOT).join(cases).join("crds/topology.yaml"));
    let theirs: Value = serde_saphyr::from_str(&theirs.unwrap()).unwrap();
    let [ours, theirs] = [generated(), theirs].map(|mut crd| {
        for version in crd["spec"]["versions"].as_array_mut().unwrap() {
            let schema = &mut version["schema"]["openAPIV3Schema"];
            *schema = without(&["description"], schema.take());
            for of_every_object in ["apiVersion", "kind", "metadata"] {
                (schema["properties"].as_object_mut().unwrap()).remove(of_every_object);
            }
            let resource = "/properties/zones/items/properties/resources/items/required";
            let required = schema.pointer_mut(resource).unwrap();
            (required.as_array_mut().unwrap()).sort_by_key(Value::to_string);
        }
        (crd["metadata"]["name"].take(), crd["spec"].take())
    });
    assert_eq!(ours, theirs);
}

fn zone(id: u32, resource: &str, [capacity, allocatable, available]: [u64; 3]) -> v1::Zone {
    let amounts = v1::Amounts {
        capacity,
        allocatable,
        available,
    };
    v1::Zone {
        id,
        costs: Vec::new(),
        resources: [(resource.into(), amounts)].into(),
    }
}

fn of(zones: impl IntoIterator<Item = v1::Zone>) -> v1::Topology {
    v1::Topology {
        zones: zones.into_iter().collect(),
        ..v1::Topology::default()
    }
}

#[test]
fn amounts_are_written_as_kubernetes_writes_them() {
    let written =
        [0, 999, 1000, 1024, 1_001_000, 2_000_000, 10_u64.pow(18)].map(|it| decimal(it).0);
    assert_eq!(written, ["0", "999", "1k", "1024", "1001k", "2M", "1E"]);
}

#[test]
fn policy_and_scope_are_joined_for_older_schedulers() {
    for (policy, scope, word) in [
        ("single-numa-node", "pod", "SingleNUMANodePodLevel"),
        ("restricted", "container", "RestrictedContainerLevel"),
        ("best-effort", "pod", "BestEffortPodLevel"),
        ("none", "container", "None"),
        ("restricted", "socket", "None"),
    ] {
        let mut topology = of([]);
        assert_eq!(TopologyContent::from(&topology).topology_policies, [""; 0]);
        topology.attributes = [(POLICY.into(), policy.into()), (SCOPE.into(), scope.into())].into();
        assert_eq!(TopologyContent::from(&topology).topology_policies, [word]);
    }
}

#[test]
fn a_topology_that_makes_no_sense_is_refused_with_the_cause() {
    let cpu = |id| zone(id, "cpu", [4, 3, 2]);
    let mut lopsided = cpu(0);
    lopsided.costs = vec![10];
    let mut wordy = of([cpu(0)]);
    wordy.attributes.insert("a".into(), "x".repeat(MAX_BYTES));
    for (topology, cause) in [
        (of([]), "zones are missing"),
        (of([cpu(1), cpu(1)]), "repeated"),
        (of((0..129).map(cpu)), "129 zones; the limit is 128"),
        (of([lopsided, cpu(1)]), "costs of zone 0"),
        (of([zone(0, "a\nb", [1; 3])]), r#""a\nb" is not a name"#),
        (of([zone(0, "cpu", [1, 1, 2])]), "amounts of cpu"),
        (of([zone(0, "memory", [1 << 63; 3])]), "amounts of memory"),
        (wordy, "bytes; the limit is 65536"),
    ] {
        let error = check(&topology).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_largest_topology_fits_in_an_object() {
    let zones = (0..).take(MAX_ZONES).map(|id| v1::Zone {
        id: u32::MAX - 1000 + id,
        costs: vec![100; MAX_ZONES],
        resources: (0..MAX_RESOURCES / MAX_ZONES)
            .flat_map(|index| zone(0, &format!("a.io/{index}"), [99; 3]).resources)
            .collect(),
    });
    let topology = of(zones);
    assert_eq!(check(&topology), Ok(()));
    assert!(json!(TopologyContent::from(&topology)).to_string().len() < 1_000_000);
}
