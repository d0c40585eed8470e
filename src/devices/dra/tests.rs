use std::sync::Arc;

use k8s_openapi::api::resource::v1::{Device, ResourceClaim};
use serde_json::{from_value, json};
use tokio::time::Instant;

use super::{
    allocation::{AllocatedDevice, Allocation},
    claims::{PreparedClaims, Refusal},
    slice::{DesiredSlice, SliceWrite, Slices, differences},
    *,
};
use crate::devices::holders::{ClaimRef, ListedClaim, ListedDevice};

struct NoConfigs;

#[tonic::async_trait]
impl ClaimConfigs for NoConfigs {
    fn setting(&self, _: &[OpaqueConfig], _: &HardwareId) -> Result<Option<String>, String> {
        Ok(None)
    }

    async fn apply(&self, _: &str, _: Option<&str>) -> Result<(), String> {
        Ok(())
    }
}

fn claim(name: &str) -> ClaimRef {
    ClaimRef {
        namespace: "ns".into(),
        name: name.into(),
        uid: name.into(),
    }
}

fn hardware(uuid: &str) -> HardwareId {
    HardwareId {
        gpu: uuid.into(),
        uuid: uuid.into(),
    }
}

/// Of the one device, `gpu-0`.
fn allocation(name: &str, admin_access: bool) -> Allocation {
    let device = AllocatedDevice {
        name: "gpu-0".into(),
        admin_access,
        ..AllocatedDevice::default()
    };
    Allocation {
        claim: claim(name),
        devices: vec![device],
        ..Allocation::default()
    }
}

fn prepare(
    claims: &mut PreparedClaims,
    name: &str,
    uuid: &str,
    state: DeviceState,
) -> Result<(), Refusal> {
    let device = DraDevice {
        spec: Device {
            name: "gpu-0".into(),
            ..Device::default()
        },
        hardware: hardware(uuid),
        cdi_name: String::new(),
        state,
    };
    let offer = DraOffer {
        checked_at: Instant::now(),
        devices: vec![device],
        configs: Arc::new(NoConfigs),
    };
    claims
        .prepare(&allocation(name, false), "", &offer)
        .map(drop)
}

/// The kubelet lists these claims, each with `gpu-0`.
fn reconcile(claims: &mut PreparedClaims, names: &[&str]) {
    let device = ListedDevice {
        name: "gpu-0".into(),
        cdi_names: Vec::new(),
    };
    let listed = |name: &&str| ListedClaim {
        claim: claim(name),
        devices: vec![device.clone()],
        ..ListedClaim::default()
    };
    claims.reconcile(names.iter().map(listed).collect::<Vec<_>>().iter(), |_| {
        Some(hardware("a"))
    });
}

#[test]
fn a_cordon_refuses_only_new_claims_and_a_claim_never_gets_other_hardware() {
    let claims = &mut PreparedClaims::default();
    assert_eq!(
        prepare(claims, "x", "a", DeviceState::Offered),
        Err(Refusal::UnknownHolders)
    );
    reconcile(claims, &[]);
    assert_eq!(
        prepare(claims, "x", "a", DeviceState::Cordoned),
        Err(Refusal::Cordoned("gpu-0".into()))
    );
    let refusal = prepare(
        claims,
        "x",
        "a",
        DeviceState::HeldByPlugin(crate::devices::holders::PodRef::default()),
    );
    assert!(matches!(refusal, Err(Refusal::HeldByPlugin(..))));
    for state in [DeviceState::Leaving, DeviceState::Cordoned] {
        assert_eq!(prepare(claims, "x", "a", state), Ok(()));
    }
    assert_eq!(
        prepare(claims, "x", "b", DeviceState::Offered),
        Err(Refusal::Replaced("gpu-0".into(), "a".into()))
    );
}

#[test]
fn a_claim_is_over_only_when_both_the_kubelet_and_the_api_server_say_so() {
    let claims = &mut PreparedClaims::default();
    reconcile(claims, &[]);
    prepare(claims, "x", "a", DeviceState::Offered).unwrap();
    reconcile(claims, &["x"]);
    assert_eq!(claims.to_verify(), []);
    claims.verify(&claim("x"), None);
    reconcile(claims, &[]);
    assert_eq!(
        (claims.holders("driver").len(), claims.to_verify()),
        (1, vec![claim("x")])
    );
    claims.verify(&claim("x"), Some(&allocation("x", false)));
    assert_eq!(claims.count(), 1);
    // It has been allocated anew, with other devices.
    claims.verify(
        &claim("x"),
        Some(&Allocation {
            devices: Vec::new(),
            ..allocation("x", false)
        }),
    );
    assert_eq!(claims.count(), 0);
}

#[test]
fn another_drivers_claim_holds_its_gpu_while_it_is_listed_unless_it_has_admin_access() {
    let claims = &mut PreparedClaims::default();
    for (listed, holders) in [(&["x"][..], 1), (&[], 0), (&["x"], 1)] {
        reconcile(claims, listed);
        assert_eq!(claims.holders("driver").len(), holders);
    }
    claims.verify(&claim("x"), Some(&allocation("x", true)));
    reconcile(claims, &["x"]);
    assert_eq!(
        (claims.holders("driver"), claims.to_verify()),
        (vec![], vec![])
    );
}

#[test]
fn version_1_of_the_record_opens() {
    let saved = json!({"isComplete": true, "settings": {"MIG-a": "3"}, "claims": [{
        "claim": {"namespace": "ns", "name": "x", "uid": "x"}, "pods": [{"namespace": "ns", "name": "p", "uid": "u"}],
        "devices": [{"name": "gpu-0", "gpu": "GPU-a", "uuid": "MIG-a", "adminAccess": false}], "isAdopted": false, "isListed": true}]});
    assert_eq!(
        json!(from_value::<PreparedClaims>(saved.clone()).unwrap()),
        saved
    );
}

#[test]
fn a_device_gets_its_requests_configs_with_the_claims_last() {
    let config = |source, requests: &[&str], driver, n| json!({"source": source, "requests": requests, "opaque": {"driver": driver, "parameters": n}});
    let result =
        |request, driver| json!({"request": request, "driver": driver, "pool": "p", "device": "d"});
    let devices = json!({
        "results": [result("a/big", "ours"), result("b", "ours"), result("a/big", "theirs")],
        "config": [config("FromClaim", &["a"], "ours", 1), config("FromClass", &[], "ours", 2),
            config("FromClaim", &["a/small", "b"], "ours", 3), config("FromClaim", &[], "theirs", 4)],
    });
    let object: ResourceClaim = from_value(json!({"metadata": {"uid": "x"}, "spec": {}, "status": {"allocation": {"devices": devices}}})).unwrap();
    let devices = Allocation::of(object, "ours", &claim("x")).unwrap().devices;
    let configs: Vec<Vec<_>> = devices
        .iter()
        .map(|it| it.configs.iter().map(|it| &it.parameters).collect())
        .collect();
    assert_eq!(json!(configs), json!([[2, 1], [2, 3]]));
}

#[test]
fn a_slice_has_a_valid_name_and_keeps_its_owner_while_the_master_is_away() {
    let (node, devices) = ("a.".repeat(126) + "a", [Device::default()]);
    let desired = |node_uid| DesiredSlice {
        driver: "gpu.nvidia.com",
        node: &node,
        node_uid,
        devices: &devices,
    };
    let Some(SliceWrite::Create(slice)) = desired("old").next_write(&Slices::new()) else {
        unreachable!()
    };
    let name = slice.metadata.name.clone().unwrap();
    assert!(crate::features::names::is_dns_name(&name), "{name}");
    let present = Slices::from([(name, slice)]);
    for (uid, is_written) in [("old", false), ("", false), ("new", true)] {
        assert_eq!(desired(uid).next_write(&present).is_some(), is_written);
    }
}

#[test]
fn a_shadow_names_the_devices_and_attributes_that_differ() {
    let device = |name, brand| {
        from_value(json!({"name": name, "attributes": {"brand": {"string": brand}, "type": {"string": "gpu"}}})).unwrap()
    };
    let present = [device("a", "x"), device("b", "x"), device("c", "x")];
    let ours = [device("d", "x"), device("b", "y"), device("a", "x")];
    let found: Vec<_> = differences(&present, &ours)
        .iter()
        .map(|it| format!("{}: {} > {}", it.device, it.before, it.after))
        .collect();
    assert_eq!(
        found,
        [
            "b: offered with brand=x > offered with brand=y",
            "c: offered > ",
            "d:  > offered"
        ]
    );
}
