use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::devices::{
    dra::{ClaimConfigs, OpaqueConfig},
    nvidia::{
        inventory::{Gpu, Mig, MigDevice, MigPlacement},
        samples::{a100, machine, slice, with_mig},
    },
};

/// A whole GPU, one with an instance that has a media extension, and one that has no instance.
fn inventory() -> Inventory {
    let gpu = Gpu {
        brand: Some(14),
        architecture: Some(8),
        addressing_mode: Some(2),
        bus_id: "0000:07:00.0".into(),
        pcie_root: Some("pci0000:00".into()),
        ..a100()
    };
    let placement = Some(MigPlacement {
        profile_id: 20,
        start: 6,
        size: 2,
    });
    let mig = Mig::Enabled(vec![MigDevice {
        profile_constant: 7,
        placement,
        ..slice(1)
    }]);
    Inventory {
        driver_version: "580.65.06".into(),
        ..machine([gpu, Gpu { mig, ..a100() }, with_mig(&[])])
    }
}

#[test]
fn devices_have_the_names_attributes_and_capacities_of_nvidias_driver() {
    let devices = devices(&inventory(), &BTreeMap::new(), |_| {
        Some(DeviceState::Offered)
    });
    let shown = |device: &DraDevice| {
        let spec = json!(device.spec);
        let fields = ["attributes", "capacity"]
            .iter()
            .flat_map(|it| spec[it].as_object().unwrap());
        let value = |it: &Value| {
            it.as_object()
                .unwrap()
                .values()
                .next()
                .unwrap()
                .to_string()
                .replace('"', "")
        };
        let fields: Vec<_> = fields
            .map(|(key, it)| format!("{key}={}", value(it)))
            .collect();
        format!("{}: {}", device.spec.name, fields.join(" "))
    };
    let expected = [
        "gpu-10: addressingMode=ATS architecture=Ada Lovelace brand=Nvidia cudaComputeCapability=8.0.0 \
         cudaDriverVersion=12.4.0 driverVersion=580.65.6 index=0 productName=NVIDIA A100-SXM4-40GB \
         resource.kubernetes.io/pciBusID=0000:07:00.0 resource.kubernetes.io/pcieRoot=pci0000:00 type=gpu \
         uuid=GPU-0 memory=40Gi",
        "gpu-11-mig-1g5gb-me-20-6: architecture=Unknown brand=Unknown cudaComputeCapability=8.0.0 \
         cudaDriverVersion=12.4.0 driverVersion=580.65.6 parentUUID=GPU-1 productName=NVIDIA A100-SXM4-40GB \
         profile=1g.5gb+me type=mig uuid=MIG-1-0 copyEngines=1 decoders=1 encoders=0 jpegEngines=0 \
         memory=4864Mi memorySlice6=1 memorySlice7=1 multiprocessors=14 ofaEngines=0",
    ];
    assert_eq!(devices.iter().map(shown).collect::<Vec<_>>(), expected);
    assert_eq!(
        units(&inventory()).1,
        ["GPU 2 is not offered: it has MIG on, and no MIG devices"]
    );
}

#[test]
fn a_listed_device_is_known_by_our_cdi_name_or_else_by_its_own() {
    for (name, cdi_name, expected) in [
        (
            "gpu-10",
            "dra.nodemark.io/gpu=MIG-1-0",
            Some("GPU-1 MIG-1-0"),
        ),
        (
            "gpu-11-mig-1g5gb-me-20-6",
            "k8s.gpu.nvidia.com/claim=x",
            Some("GPU-1 MIG-1-0"),
        ),
        ("gpu-11-mig-20-6-2", "", Some("GPU-1 GPU-1")),
        ("gpu-vfio-0", "", None),
    ] {
        let device = ListedDevice {
            name: name.into(),
            cdi_names: vec![cdi_name.into()],
        };
        let found = identify(&inventory(), &device).map(|it| format!("{} {}", it.gpu, it.uuid));
        assert_eq!(found.as_deref(), expected);
    }
}

#[test]
fn the_last_config_of_the_devices_kind_applies() {
    let config = |kind, interval: Option<&str>, names_request| {
        let sharing = json!({"strategy": "TimeSlicing", "timeSlicingConfig": interval.map(|it| json!({"interval": it}))});
        let parameters =
            json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing});
        OpaqueConfig {
            parameters,
            names_request,
        }
    };
    let gpu = |interval| config("GpuConfig", Some(interval), false);
    let mig = |names_request| config("MigDeviceConfig", None, names_request);
    let reader = NvidiaClaimConfigs {
        host_root: "/".into(),
        config: Arc::default(),
    };
    for (uuid, configs, expected) in [
        (
            "GPU",
            vec![gpu("Long"), gpu("Short"), mig(false)],
            Ok(Some("1")),
        ),
        ("GPU", vec![gpu("Long"), gpu("Default")], Ok(None)),
        ("GPU", vec![mig(true)], Err("it is a whole GPU")),
        (
            "GPU",
            vec![gpu("long")],
            Err("expected one of `Default`, `Short`"),
        ),
        ("MIG", vec![gpu("Long"), mig(true)], Ok(None)),
        (
            "MIG",
            vec![config("MigDeviceConfig", Some("Long"), true)],
            Err("no timeSlicingConfig"),
        ),
    ] {
        let found = reader.setting(
            &configs,
            &HardwareId {
                gpu: "GPU".into(),
                uuid: uuid.into(),
            },
        );
        match expected {
            Ok(setting) => assert_eq!(found, Ok(setting.map(String::from))),
            Err(cause) => assert!(
                found.as_ref().is_err_and(|it| it.contains(cause)),
                "{found:?}"
            ),
        }
    }
}
