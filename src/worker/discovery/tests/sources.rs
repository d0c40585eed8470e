//! The sets and labels of the built-in sources.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use super::*;
use crate::features::FeaturesSpec;

fn scan_of(files: &[(&str, &str)], yaml: &str) -> Report {
    let machine = FakeMachine::bare();
    machine.write_all(files);
    machine.scan(yaml)
}

#[test]
fn a_server_gets_every_built_in_label() {
    let report = FakeMachine::server().scan("core: {labelSources: [all, -cpu]}");
    let expected = [
        "kernel-config.NO_HZ=true",
        "kernel-selinux.enabled=true",
        "kernel-version.full=6.1.0",
        "kernel-version.major=6",
        "kernel-version.minor=1",
        "kernel-version.revision=0",
        "memory-numa=true",
        "memory-nv.dax=true",
        "memory-nv.present=true",
        "memory-swap=true",
        "network-sriov.capable=true",
        "pci-0302_10de.present=true",
        "storage-nonrotationaldisk=true",
        "system-os_release.ID=debian",
        "system-os_release.VERSION_ID=13",
        "system-os_release.VERSION_ID.major=13",
        "usb-ff_1a6e_089a.present=true",
        "rack=r1",
        "rdma.available=true",
    ];
    assert_eq!(labels(&report, ""), expected);
    assert_eq!(set(&report, "kernel.kvm"), "enabled=true");
    assert_eq!(set(&report, "system.name"), "nodename=n0");
    assert_eq!(set(&report, "system.dmiid"), "sys_vendor=Acme");
    assert_eq!(set(&report, "storage.block"), "name=sda rotational=0");
    assert_eq!(set(&report, "memory.numa"), "is_numa=true node_count=2");
    assert_eq!(
        set(&report, "cpu.pstate"),
        if cfg!(target_arch = "x86_64") {
            "status=passive"
        } else {
            ""
        }
    );
}

#[test]
fn an_empty_root_is_a_machine_without_anything() {
    let report = FakeMachine::bare().scan("");
    assert_eq!(report.warnings, [""; 0]);
    for absent in [
        "pci.device",
        "kernel.config",
        "system.osrelease",
        "fake.flag",
    ] {
        assert_eq!(set(&report, absent), "absent", "{absent}");
    }
    for empty in ["usb.device", "memory.nv", "local.label", "cpu.topology"] {
        assert_eq!(set(&report, empty), "", "{empty}");
    }
    assert_eq!(set(&report, "memory.hugepages"), "enabled=false");
    assert_eq!(labels(&report, ""), labels(&report, "cpu-"));
}

#[test]
fn kernel_releases_give_a_valid_name_and_their_numbers() {
    for (release, full, numbers) in [
        ("5.4.51-v8+", "5.4.51-v8", Some(["5", "4", "51"])),
        (
            "6.12.38+deb13-amd64",
            "6.12.38_deb13-amd64",
            Some(["6", "12", "38"]),
        ),
        ("6.6.56+", "6.6.56", Some(["6", "6", "56"])),
        ("6.1-rc2", "6.1-rc2", Some(["6", "1", ""])),
        ("6.6.57.1-5.azl3", "6.6.57.1-5.azl3", Some(["6", "6", "57"])),
        ("5.4.0.el8", "5.4.0.el8", Some(["5", "4", "0"])),
        ("4.19.57v7l", "4.19.57v7l", Some(["4", "19", "57"])),
        ("custom", "custom", None),
    ] {
        let report = scan_of(&[("proc/sys/kernel/osrelease", release)], "");
        let part = |name| label(&report, &format!("kernel-version.{name}"));
        assert_eq!(part("full"), Some(full));
        let expected = numbers.map_or([None; 3], |numbers| numbers.map(Some));
        assert_eq!(
            ["major", "minor", "revision"].map(part),
            expected,
            "{release}"
        );
    }
}

#[test]
fn os_release_loses_either_kind_of_quote_and_gives_openshifts_labels() {
    let text = "\u{feff}ID=\"rhcos\"\r\n# A=comment\nEMPTY=\nVERSION_ID='22.04.x'\nNAME=\"A B\"\n\
                OSTREE_VERSION='48.84.202107271439-0'\nRHEL_VERSION=8.4\nOPENSHIFT_VERSION=\"4.8\"";
    let report = scan_of(&[("etc/os-release", text)], "");
    let expected = [
        "ID=rhcos",
        "OPENSHIFT_VERSION=4.8",
        "OSTREE_VERSION=48.84.202107271439-0",
        "RHEL_VERSION=8.4",
        "VERSION_ID=22.04.x",
        "VERSION_ID.major=22",
        "VERSION_ID.minor=04",
    ];
    let expected = expected.map(|label| format!("system-os_release.{label}"));
    assert_eq!(labels(&report, "system-"), expected);
    assert!(set(&report, "system.osrelease").starts_with("ID=rhcos NAME=A B OPEN"));
}

#[test]
fn a_built_in_label_with_an_invalid_value_is_dropped_alone() {
    let report = scan_of(&[("etc/os-release", "ID=a\nVERSION_ID=\"1 b\"")], "");
    assert_eq!(labels(&report, "system-"), ["system-os_release.ID=a"]);
    assert!(warns(&report, "os_release.VERSION_ID=1 b"));
}

#[test]
fn links_resolve_inside_the_root() {
    let machine = FakeMachine::bare();
    machine.write("usr/lib/os-release", "ID=inside");
    machine.link("lib", "usr/lib");
    for target in [
        "/usr/lib/os-release",
        "/lib/../lib/os-release",
        "../../../../lib/os-release",
    ] {
        machine.link("etc/os-release", target);
        assert_eq!(set(&machine.scan(""), "system.osrelease"), "ID=inside");
    }
}

#[test]
fn the_kernel_config_comes_from_the_first_place_that_has_one() {
    let machine = FakeMachine::server();
    let options = |yaml: &str| set(&machine.scan(yaml), "kernel.config");
    machine.write(
        "usr/lib/modules/6.1.0/config",
        "# CONFIG_A is not set\nCONFIG_B=\"x=y\"\n",
    );
    assert_eq!(options(""), "B=x=y");

    machine.write("proc/config.gz", "not gzip");
    assert_eq!(options(""), "B=x=y");
    let mut zip = GzEncoder::new(Vec::new(), Compression::fast());
    zip.write_all(b"CONFIG_HZ=250\nCONFIG_KVM=m\n").unwrap();
    machine.write("proc/config.gz", zip.finish().unwrap());
    let report = machine.scan("sources: {kernel: {configOpts: [HZ, KVM, NO_HZ]}}");
    let expected = ["kernel-config.HZ=250", "kernel-config.KVM=true"];
    assert_eq!(labels(&report, "kernel-config"), expected);

    machine.write("mine", "CONFIG_MINE=y");
    let mine = machine.path("mine");
    let yaml = format!("sources: {{kernel: {{kconfigFile: {}}}}}", mine.display());
    assert_eq!(options(&yaml), "MINE=y");
}

#[test]
fn enabled_modules_are_the_loaded_and_the_built_in_ones() {
    let machine = FakeMachine::server();
    machine.write(
        "lib/modules/6.1.0/modules.builtin",
        "kernel/a/dm-mod.ko\nother\n",
    );
    let modules = || set(&machine.scan(""), "kernel.enabledmodule");
    assert_eq!(modules(), "dm-mod | ib_uverbs | rdma_ucm");
    machine.remove("proc/modules");
    assert_eq!(modules(), "dm-mod");
    machine.remove("lib");
    assert_eq!(modules(), "absent");
}

#[test]
fn huge_pages_have_kubernetes_names() {
    let machine = FakeMachine::bare();
    for size in [64, 2048, 1_048_576] {
        machine.write(
            &format!("sys/kernel/mm/hugepages/hugepages-{size}kB/nr_hugepages"),
            "0\n",
        );
    }
    assert_eq!(
        set(&machine.scan(""), "memory.hugepages"),
        "enabled=false hugepages-1Gi=0 hugepages-2Mi=0 hugepages-64Ki=0"
    );
    let report = FakeMachine::server().scan("");
    assert_eq!(
        set(&report, "memory.hugepages"),
        "enabled=true hugepages-2Mi=4"
    );
}

#[test]
fn bonding_masters_and_a_speed_that_cannot_be_read_give_no_warning() {
    let machine = FakeMachine::bare();
    machine.write_all(&[
        ("sys/class/net/bonding_masters", "bond0\n"),
        ("sys/class/net/ifb0/mtu", "1500\n"),
        ("sys/class/net/eth0/speed", "1000\n"),
        ("sys/class/net/eth0/device/sriov_numvfs", "2\n"),
    ]);
    machine.make_unreadable("sys/class/net/ifb0/speed");
    let report = machine.scan("");
    assert_eq!(set(&report, "network.virtual"), "mtu=1500 name=ifb0");
    assert_eq!(
        set(&report, "network.device"),
        "name=eth0 speed=1000 sriov_numvfs=2"
    );
    assert_eq!(
        labels(&report, "network-"),
        ["network-sriov.configured=true"]
    );
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn the_loopbacks_speed_fails_with_einval_and_it_stays() {
    let error = fs::read("/sys/class/net/lo/speed").unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
    let host = Host {
        root: "/".into(),
        ..FakeMachine::bare().host()
    };
    let report = scan(&host, &config("core: {featureSources: [network]}"));
    let interfaces = source::instances(&report.features, "network.virtual");
    let lo = interfaces.iter().find(|it| it.has("name", "lo")).unwrap();
    assert!(lo.get("mtu").is_some() && lo.get("speed").is_none());
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn a_usb_device_without_a_class_is_listed_once_per_interface() {
    let files = [
        ("sys/bus/usb/devices/1-1/bDeviceClass", "00\n"),
        ("sys/bus/usb/devices/1-1/idProduct", "02\n"),
        ("sys/bus/usb/devices/1-1/serial", "\n"),
        ("sys/bus/usb/devices/1-1/1-1:1.0/bInterfaceClass", "0e\n"),
        ("sys/bus/usb/devices/1-1/1-1:1.1/bInterfaceClass", "0e\n"),
        ("sys/bus/usb/devices/1-1/power/level", "on\n"),
        ("sys/bus/usb/devices/1-1:1.0/bInterfaceClass", "0e\n"),
    ];
    let report = scan_of(&files, "");
    assert_eq!(
        set(&report, "usb.device"),
        "class=0e device=02 | class=0e device=02"
    );
    assert_eq!(labels(&report, "usb-"), ["usb-0e__02.present=true"]);
}

#[test]
fn pci_labels_follow_the_class_list_and_the_fields() {
    let machine = FakeMachine::server();
    machine.plug("sys/bus/pci/devices/a", "0x0b4000", "0x8086");
    machine.write("sys/bus/pci/devices/a/sriov_totalvfs", "0\n");
    machine.write("sys/bus/pci/devices/incomplete/class", "0x030000\n");
    let with = |section: &str| machine.scan(&format!("sources: {{pci: {{{section}}}}}"));

    let report = with("deviceClassWhitelist: [0B], deviceLabelFields: [device, class, colour]");
    let expected = ["pci-0b40_1.present=true", "pci-0b40_1.sriov.capable=true"];
    assert_eq!(labels(&report, "pci-"), expected);
    assert!(warns(&report, "sources.pci.deviceLabelFields: \"colour\""));

    let report = with("deviceClassWhitelist: ['03'], deviceLabelFields: [colour]");
    assert_eq!(labels(&report, "pci-"), [format!("{GPU_LABEL}=true")]);
    assert_eq!(labels(&with("deviceClassWhitelist: []"), "pci-"), [""; 0]);
}

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn a_real_servers_pci_devices_read_as_in_nfd() {
    let cases = cases();
    let host = Host {
        root: cases.join("hosts/pci-server"),
        ..FakeMachine::bare().host()
    };
    let report = scan(&host, &WorkerConfig::default());
    let recorded = fs::read(cases.join("hosts/pci-server.json")).unwrap();
    let recorded: serde_json::Value = serde_json::from_slice(&recorded).unwrap();
    let mut ours = serde_json::to_value(FeaturesSpec::from(&report.features)).unwrap();
    // The recording lacks this element. OpenShift's NFD does not read it; upstream's does.
    let accelerator = &mut ours["instances"]["pci.device"]["elements"][8]["attributes"];
    let version = accelerator
        .as_object_mut()
        .unwrap()
        .remove("iommu/intel-iommu/version");
    assert_eq!(version, Some("1:0".into()));
    assert_eq!(ours["instances"]["pci.device"], recorded["pci.device"]);
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn the_fake_source_runs_only_when_named() {
    let yaml = "core: {featureSources: [fake], labelSources: [fake]}\n\
                sources: {fake: {labels: {fakefeature3: x, example.com/y: z}}}";
    let report = FakeMachine::server().scan(yaml);
    let expected = [
        "example.com/y=z",
        "fake-fakefeature1=true",
        "fake-fakefeature2=true",
        "fake-fakefeature3=x",
    ];
    assert_eq!(labels(&report, ""), expected);
    assert_eq!(set(&report, "fake.flag"), "flag_1 | flag_2 | flag_3");
    assert_eq!(
        set(&report, "fake.attribute"),
        "attr_1=true attr_2=false attr_3=10"
    );
    assert!(
        set(&report, "fake.instance").ends_with("attr_3=100 name=instance_2 | name=instance_3")
    );
}
