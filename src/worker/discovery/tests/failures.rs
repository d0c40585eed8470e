//! A source that fails is unknown, not absent.

use std::os::unix::fs::MetadataExt;

use super::*;

/// Each set's main file or folder.
const MAIN_PATHS: [(&str, &str); 16] = [
    ("kernel.config", "boot/config-6.1.0"),
    ("kernel.enabledmodule", "lib/modules/6.1.0/modules.builtin"),
    ("kernel.kvm", "sys/devices/virtual/misc"),
    ("kernel.loadedmodule", "proc/modules"),
    ("kernel.selinux", "sys/fs"),
    ("kernel.version", "proc/sys/kernel/osrelease"),
    ("local.label", "features.d"),
    ("memory.hugepages", "sys/kernel/mm/hugepages"),
    ("memory.numa", "sys/bus/node/devices"),
    ("memory.nv", "sys/bus/nd/devices"),
    ("memory.swap", "proc/swaps"),
    ("network.device", "sys/class/net"),
    ("pci.device", "sys/bus/pci/devices"),
    ("storage.block", "sys/block"),
    ("system.osrelease", "etc/os-release"),
    ("usb.device", "sys/bus/usb/devices"),
];

/// Runs a worker, does `damage`, and checks that the next worker says the same, with a warning.
async fn survives(what: &str, damage: impl Fn(&FakeMachine)) -> Arc<Report> {
    let machine = FakeMachine::server();
    let before = machine.run_once("").await;
    damage(&machine);
    let after = machine.run_once("").await;
    assert_eq!(after.labels, before.labels, "{what}");
    assert_eq!(after.features, before.features, "{what}");
    assert!(warns(&after, "keeps"), "{what}");
    after
}

fn swap_file_and_folder(machine: &FakeMachine, path: &str) {
    let was_folder = machine.path(path).is_dir();
    machine.remove(path);
    machine.write(
        &if was_folder {
            path.into()
        } else {
            format!("{path}/x")
        },
        "",
    );
}

#[test]
fn with_nothing_saved_an_unreadable_set_is_unknown() {
    for (name, path) in MAIN_PATHS {
        for damage in [FakeMachine::make_unreadable, swap_file_and_folder] {
            let machine = FakeMachine::server();
            damage(&machine, path);
            let report = machine.scan("");
            assert_eq!(set(&report, name), "unknown", "{name}");
            assert!(warns(&report, path), "{name}");
        }
    }
}

#[tokio::test]
async fn an_unreadable_set_keeps_its_value_across_a_restart() {
    for (name, path) in MAIN_PATHS {
        survives(name, |machine| machine.make_unreadable(path)).await;
    }
}

#[tokio::test]
async fn a_lost_mount_takes_no_label_and_the_warning_says_how_to_accept_it() {
    for path in [
        "sys",
        "proc",
        "etc",
        "boot",
        "lib",
        "features.d",
        "sys/bus/pci",
        "sys/kernel",
    ] {
        let report = survives(path, |machine| machine.remove(path)).await;
        assert!(warns(&report, ".json and restart the worker"), "{path}");
    }
    survives("an empty mount point", |machine| {
        machine.remove("sys");
        fs::create_dir(machine.path("sys")).unwrap();
        machine.write("etc/os-release", "");
    })
    .await;

    let machine = FakeMachine::server();
    machine.run_once("").await;
    machine.remove("sys/bus/pci");
    assert!(warns(
        &*machine.run_once("").await,
        "state/discovery/pci.json"
    ));
    machine.remove("state/discovery/pci.json");
    assert_eq!(set(&*machine.run_once("").await, "pci.device"), "absent");
}

#[tokio::test]
async fn an_attribute_that_stops_being_readable_takes_no_label() {
    let vendor = format!("{GPU}/vendor");
    for path in [
        &vendor,
        "sys/block/sda/queue/rotational",
        "sys/class/net/eth0/device/sriov_totalvfs",
        "sys/bus/usb/devices/1-1/idVendor",
        "sys/devices/virtual/dmi/id/sys_vendor",
    ] {
        survives(path, |machine| machine.make_unreadable(path)).await;
    }
}

#[tokio::test]
async fn an_attribute_that_was_never_readable_is_just_left_out() {
    let machine = FakeMachine::server();
    machine.make_unreadable("sys/block/sda/queue/zoned");
    machine.run_once("").await;
    machine.write("sys/block/sda/queue/rotational", "1\n");
    let report = machine.run_once("").await;
    assert_eq!(set(&report, "storage.block"), "name=sda rotational=1");
    assert_eq!(report.warnings, [""; 0]);
}

#[tokio::test]
async fn what_machines_do_lose_goes() {
    let machine = FakeMachine::server();
    machine.run_once("").await;
    for path in [
        GPU,
        "sys/bus/usb",
        "sys/bus/nd",
        "sys/devices/virtual/misc",
        "sys/fs/selinux",
    ] {
        machine.remove(path);
    }
    machine.write("proc/sys/kernel/osrelease", "6.2.0\n");
    let report = machine.run_once("").await;
    assert_eq!(*report, machine.scan(""));
    assert_eq!(set(&report, "kernel.config"), "absent");
    assert_eq!(set(&report, "kernel.enabledmodule"), "absent");
}

#[tokio::test]
async fn one_kernels_config_never_stands_in_for_anothers() {
    let machine = FakeMachine::server();
    machine.run_once("").await;
    machine.write("proc/sys/kernel/osrelease", "6.2.0\n");
    machine.make_unreadable("boot");
    assert_eq!(
        set(&*machine.run_once("").await, "kernel.config"),
        "unknown"
    );
}

#[tokio::test]
async fn an_unchanged_kernel_config_is_shared_and_a_changed_one_is_seen() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("");
    let first = worker.until(|_| true).await;
    machine.write("proc/modules", "");
    worker.uevent("module", "/module/rdma_ucm");
    let second = worker.until(|report| !has(report, "rdma.available")).await;
    let [first, second] = [&first, &second].map(|it| it.features.get("kernel.config").unwrap());
    assert!(std::ptr::eq(first, second));
    machine.write("boot/config-6.1.0", "CONFIG_NO_HZ=n\n");
    worker.configure("");
    worker
        .until(|report| label(report, "kernel-config.NO_HZ") == Some("n"))
        .await;
}

#[tokio::test]
async fn a_source_that_is_switched_off_is_absent_and_forgotten() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("");
    worker.until(|_| true).await;
    machine.make_unreadable("sys/bus/pci");
    worker.configure("core: {featureSources: [all, -pci, -local]}");
    let report = worker.until(|report| !has(report, GPU_LABEL)).await;
    assert_eq!(
        [set(&report, "pci.device"), set(&report, "local.label")],
        ["absent"; 2]
    );
    assert!(!machine.path("state/discovery/local.json").exists());
    worker.configure("");
    worker
        .until(|report| set(report, "pci.device") == "unknown")
        .await;
}

#[test]
fn an_unknown_set_is_reported_even_if_it_is_not_to_be_published() {
    let machine = FakeMachine::server();
    machine.make_unreadable("sys/bus/pci");
    let report = machine.scan("core: {noPublishFeatures: [pci.*]}");
    assert_eq!(set(&report, "pci.device"), "unknown");
}

#[test]
fn a_pipe_or_a_huge_file_is_refused_and_not_waited_for() {
    let machine = FakeMachine::server();
    machine.remove("etc/os-release");
    let (fifo, mode) = (machine.path("etc/os-release"), rustix::fs::Mode::RUSR);
    rustix::fs::mkfifoat(rustix::fs::CWD, fifo, mode).unwrap();
    machine.write(
        "proc/modules",
        vec![b'a'; crate::files::dir::MAX_FILE_BYTES + 1],
    );
    let report = machine.scan("");
    assert!(warns(&report, "os-release: not a regular file"));
    assert!(warns(&report, "modules: larger than"));
}

#[tokio::test]
async fn a_state_file_that_cannot_be_used_is_a_warning_and_is_replaced() {
    for (content, cause) in [
        (r#"{"version": 1, "sav"#, "EOF"),
        (r#"{"version": 2, "saved": 7}"#, "version 2"),
    ] {
        let machine = FakeMachine::server();
        machine.write("state/discovery/pci.json", content);
        let report = machine.run_once("").await;
        assert!(has(&report, GPU_LABEL) && warns(&report, cause), "{cause}");
        assert_eq!(machine.run_once("").await.warnings, [""; 0]);
    }
}

#[tokio::test]
async fn state_in_the_documented_format_is_read() {
    let machine = FakeMachine::bare();
    let pci = r#"{"version": 1, "later": true, "saved": {"pci.device": {"set":
        {"instances": [{"class": "0302", "vendor": "10de"}]}}}}"#;
    machine.write("state/discovery/pci.json", pci);
    let local = r#"{"version": 1, "saved": {"site": ["rack=r1\n"]}}"#;
    machine.write("state/discovery/local.json", local);
    let report = machine.run_once("").await;
    assert!(has(&report, GPU_LABEL) && has(&report, "rack"));
}

#[tokio::test]
async fn without_a_writable_state_folder_memory_serves() {
    let machine = FakeMachine::server();
    machine.write("state", "a file");
    let mut worker = machine.start("");
    let report = worker.until(|_| true).await;
    assert!(report.warnings.len() == 1 && warns(&report, "cannot write"));
    machine.make_unreadable("sys/bus/pci");
    worker.configure("");
    let report = worker
        .until(|report| warns(report, "pci.device keeps"))
        .await;
    assert!(has(&report, GPU_LABEL));
}

#[tokio::test]
async fn state_is_written_only_when_it_changes() {
    let machine = FakeMachine::server();
    let inodes = || {
        let inode = |name| {
            machine
                .path(&format!("state/discovery/{name}.json"))
                .metadata()
                .unwrap()
                .ino()
        };
        ["cpu", "kernel", "local", "pci"].map(inode)
    };
    machine.run_once("").await;
    let before = inodes();
    machine.remove(GPU);
    machine.run_once("").await;
    assert_eq!(inodes()[..3], before[..3]);
    assert_ne!(inodes()[3], before[3]);
}
