use kube::CustomResourceExt as _;
use serde_json::{Value, json};

use super::*;
use crate::api::crd_files::{assert_like_those_in, assert_not_stale, tidy};

const ROOT: &str = "/spec/versions/0/schema/openAPIV3Schema/properties";

fn generated() -> [Value; 2] {
    [AcceleratorFunction::crd(), FpgaRegion::crd()].map(|crd| {
        let mut crd = tidy(crd);
        // Nothing reads it, but objects exported from a cluster with Intel's CRDs may have it.
        crd.pointer_mut(ROOT).unwrap()["status"] = json!({"type": "object"});
        crd
    })
}

#[test]
fn the_crds_in_deploy_are_not_stale() {
    assert_not_stale("fpga", &generated());
}

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn the_crds_are_intels_but_for_a_pattern_that_admits_only_the_two_modes() {
    let mut ours = generated();
    let pattern = format!("{ROOT}/spec/properties/mode/pattern");
    *ours[0].pointer_mut(&pattern).unwrap() = "^af|region$".into();
    assert_like_those_in("crds/fpga.yaml", &ours);
}

#[test]
fn a_functions_name_holds_both_ids() {
    let interface = "69528db6eb31577a8c3668f9faa081f6";
    assert_eq!(
        function_resource(interface, "d8424dc4a4a3c413f89e433683f9040b").unwrap(),
        "fpga.intel.com/af-695.d84.aVKNtusxV3qMNmj5-qCB9thCTcSko8QT-J5DNoP5BAs"
    );
    assert_eq!(
        function_resource("000000000", "fffffffff").unwrap(),
        "fpga.intel.com/af-000.fff.AAAAAA______"
    );
    for bad in ["d8424dc4a", "D8424DC4", "", "éééé"] {
        assert_eq!(function_resource(interface, bad), None, "{bad}");
    }
}
