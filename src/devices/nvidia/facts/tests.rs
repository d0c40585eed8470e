use std::fs;

use proptest::prelude::*;
use tempfile::tempdir;

use super::*;
use crate::devices::nvidia::{
    config::SharingStrategy,
    samples::{config, put, seeded},
    vgpu::HostDriver,
};

const DEVICE: &str = "sys/bus/pci/devices/0000:07:00.0";

/// A config space whose second capability is the vendor's, with `body` after its header.
fn space(body: &[u8]) -> Vec<u8> {
    let mut space = vec![0; 4096];
    (space[0x06], space[0x34]) = (0x10, 0x68);
    space[0x68..0x6a].copy_from_slice(&[0x05, 0xc0]);
    space[0xc0..0xc3].copy_from_slice(&[0x09, 0, u8::try_from(body.len() + 3).unwrap()]);
    space[0xc3..][..body.len()].copy_from_slice(body);
    space
}

const VIRTUAL: &[u8] = b"VF\x01\x03?\x00\x16460.16\0\0\0\0r460_00\0\0\0";

#[test]
fn a_virtual_gpu_is_recognized_by_its_capability() {
    let driver = HostDriver {
        version: "460.16".into(),
        branch: "r460_00".into(),
    };
    let found = |body| Vgpu::in_config_space(&space(body));
    assert_eq!(found(VIRTUAL), Some(Vgpu::Present(Some(driver))));
    assert_eq!(found(b"VF\x01\x00"), Some(Vgpu::Present(None)));
    assert_eq!(found(b"\x01\0\0\0"), None);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_damage_to_a_config_space_causes_a_panic_or_a_loop(
        damage in prop::collection::vec((prop_oneof![0x68..0x6a_usize, 0xc0..0xcb_usize], any::<u8>()), 1..4),
    ) {
        let mut space = space(VIRTUAL);
        for (at, byte) in damage {
            space[at] = byte;
        }
        let is_marked = space.windows(2).any(|pair| pair == b"VF");
        prop_assert!(Vgpu::in_config_space(&space[..256]).is_none() || is_marked);
    }
}

#[test]
fn what_cannot_be_read_keeps_its_last_value_and_what_reads_as_nothing_does_not() {
    let host = tempdir().unwrap();
    let (root, config) = (host.path(), config(""));
    put(root, MACHINE_TYPE_FILE, "DGX A100\n");
    put(root, &format!("{DEVICE}/vendor"), "0x10de\n");
    put(root, &format!("{DEVICE}/config"), space(VIRTUAL));
    let first = HostFacts::read(root, &config);
    assert_eq!(first.machine_type.as_deref(), Some("DGX A100"));
    assert!(matches!(first.vgpu, Some(Vgpu::Present(_))));
    let saved: HostFacts = serde_json::from_value(serde_json::to_value(&first).unwrap()).unwrap();

    // This is all that sysfs shows to a process without CAP_SYS_ADMIN.
    put(root, &format!("{DEVICE}/config"), &space(VIRTUAL)[..64]);
    fs::remove_dir_all(root.join("sys/class")).unwrap();
    let failed = HostFacts::read(root, &config);
    assert_eq!((&failed.machine_type, &failed.vgpu), (&None, &None));
    let mut kept = failed.or_last(&saved);
    assert!(kept.failures.pop().unwrap().contains("CAP_SYS_ADMIN"));
    assert_eq!(kept, first);

    put(root, &format!("{DEVICE}/config"), space(b"\x01"));
    let plain = HostFacts::read(root, &config).or_last(&saved);
    assert_eq!(plain.vgpu, Some(Vgpu::Absent));
}

#[test]
fn device_nodes_are_looked_for_under_the_dev_root() {
    let host = tempdir().unwrap();
    put(host.path(), "/dev/nvidia-modeset", "");
    for node in ["/dev/nvidiactl", "/dev/nvidia-uvm", IMEX_NODE] {
        put(host.path(), &under("/run/nvidia/driver", node), "");
    }
    put(
        host.path(),
        MIG_MINORS,
        "config 1\nnonsense\ngpu0/gi1/access 12\n",
    );
    let config = config(
        "imex: {channelIDs: [0]}\n\
         flags: {migStrategy: mixed, nvidiaDriverRoot: /run/nvidia/driver, plugin: {passDeviceSpecs: true}}",
    );
    let facts = HostFacts::read(host.path(), &config);
    assert!(facts.gives_imex(&config));
    assert_eq!(
        facts.control_nodes.unwrap(),
        ["/dev/nvidiactl", "/dev/nvidia-uvm"]
    );
    assert_eq!(facts.mig_minors.unwrap()["gpu0/gi1/access"], 12);
}

#[test]
fn modules_switch_extras_on_only_under_the_operator_and_only_if_unset() {
    let host = tempdir().unwrap();
    let extras = |text| {
        let config = config(text);
        let extras = HostFacts::read(host.path(), &config).extras(&config);
        extras
            .enabled()
            .map(ExtraKind::cdi_class)
            .collect::<Vec<_>>()
    };
    put(
        host.path(),
        "proc/modules",
        "nvidia_fs 1 0 -\nnvidia 9 2 gdrdrv,\n",
    );
    assert_eq!(extras(""), [""; 0]);
    put(host.path(), operator::DRIVER_READY, "");
    assert_eq!(extras(""), ["gds", "mofed"]);
    assert_eq!(
        extras("flags: {mofedEnabled: false, gdrcopyEnabled: true}"),
        ["gdrcopy", "gds"]
    );
}

#[test]
fn gkes_file_is_read_and_a_bad_one_keeps_the_last() {
    let host = tempdir().unwrap();
    let mut config = config("");
    config.gke = true;
    assert_eq!(
        HostFacts::read(host.path(), &config).gke,
        Some(GkeConfig::default())
    );
    let read = |text| {
        put(host.path(), "etc/nvidia/gpu_config.json", text);
        HostFacts::read(host.path(), &config)
    };
    let old = read(
        r#"{"MaxTimeSharedClientsPerGPU": 3, "GPUSharingConfig": {"GPUSharingStrategy": "mps"}}"#,
    );
    assert_eq!(
        old.gke.unwrap().sharing,
        Some((SharingStrategy::TimeSlicing, 3))
    );
    let good = read(
        r#"{"GPUPartitionSize": "1g.5gb", "HealthCriticalXid": [79],
            "GPUSharingConfig": {"GPUSharingStrategy": "mps", "MaxSharedClientsPerGPU": 1}}"#,
    );
    let expected = GkeConfig {
        is_partitioned: true,
        sharing: Some((SharingStrategy::Mps, 1)),
    };
    assert_eq!(good.gke, Some(expected));
    let bad = read(r#"{"GPUSharingConfig": {"MaxSharedClientsPerGPU": 2}}"#).or_last(&good);
    assert_eq!(bad.gke, Some(expected));
    assert!(
        bad.failures[0].contains("gpu_config.json:1: GPUSharingConfig"),
        "{bad:?}"
    );
}

#[test]
fn gkes_last_good_config_is_saved() {
    use crate::devices::nvidia::config::SharingStrategy::{Mps, TimeSlicing};

    for (is_partitioned, sharing) in [
        (true, None),
        (false, Some((Mps, 2))),
        (true, Some((TimeSlicing, 3))),
    ] {
        let facts = HostFacts {
            gke: Some(GkeConfig {
                is_partitioned,
                sharing,
            }),
            ..HostFacts::default()
        };
        let saved = serde_json::from_str(&serde_json::to_string(&facts).unwrap()).unwrap();
        assert_eq!(HostFacts::default().or_last(&saved), facts);
    }
}
