use kube::CustomResourceExt as _;
use serde_json::{Value, json};

use super::*;
use crate::api::crd_files::{assert_like_those_in, assert_not_stale, tidy};

fn generated() -> [Value; 3] {
    let crds = [
        NodeFeature::crd(),
        NodeFeatureGroup::crd(),
        NodeFeatureRule::crd(),
    ];
    crds.map(tidy)
}

#[test]
fn the_crds_in_deploy_are_not_stale() {
    assert_not_stale("nfd", &generated());
}

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn the_crds_accept_and_keep_exactly_what_nfds_do() {
    assert_like_those_in("crds/nfd.yaml", &generated());
}

#[test]
fn an_unknown_operator_or_type_does_not_stop_the_object_from_decoding() {
    let term = json!({"feature": "a.b", "matchName": {"op": "Near", "type": "colour"}});
    let spec = json!({"rules": [{"name": "r", "matchFeatures": [term]}]});
    let decoded: NodeFeatureRuleSpec = serde_json::from_value(spec.clone()).unwrap();
    assert_eq!(serde_json::to_value(decoded).unwrap(), spec);
}

#[test]
fn a_taint_leaves_out_its_empty_fields() {
    let written = json!({"key": "a/b", "effect": "NoSchedule"});
    let taint: Taint = serde_json::from_value(written.clone()).unwrap();
    assert_eq!(serde_json::to_value(taint).unwrap(), written);
}
