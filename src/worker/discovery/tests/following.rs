//! What makes a running worker look again.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use parking_lot::Mutex;
use tokio::time::{Instant, interval};

use super::*;
use crate::worker::discovery::{read_result::ReadResult, source::SetReader};

const NIC: &str = "sys/bus/pci/devices/0000:02:00.0";

#[tokio::test]
async fn the_first_report_is_what_a_scan_gives() {
    let machine = FakeMachine::server();
    let report = machine.run_once("").await;
    assert_eq!(*report, machine.scan(""));
    assert_eq!(report.warnings, [""; 0]);
    assert!(has(&report, GPU_LABEL) && has(&report, "rack"));
}

#[tokio::test]
async fn a_pass_that_finds_nothing_new_wakes_nobody() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("");
    let first = worker.until(|_| true).await;
    worker.configure("core: {sleepInterval: 1s}");
    let quiet = timeout(Duration::from_millis(500), worker.reports.changed()).await;
    assert!(quiet.is_err());
    machine.plug(NIC, "0x020000", "0x15b3");
    let second = worker.until(|report| *report != *first).await;
    assert!(has(&second, "rdma.capable"));
}

#[tokio::test]
async fn a_plugged_device_is_reported_within_two_seconds_even_in_a_storm_of_veths() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("core: {sleepInterval: 0}");
    worker.until(|_| true).await;
    let mut reports = worker.reports.clone();
    machine.plug(NIC, "0x020000", "0x15b3");
    let plugged = Instant::now();
    worker.uevent("pci", "/devices/pci0000:00/0000:02:00.0");
    let storm = async {
        let mut tick = interval(Duration::from_millis(2));
        while plugged.elapsed() < Duration::from_secs(20) {
            tick.tick().await;
            worker.uevent("net", "/devices/virtual/net/veth0");
        }
    };
    tokio::select! {
        () = storm => panic!("starved"),
        _ = reports.wait_for(|report| has(report.as_ref().unwrap(), "rdma.capable")) => {}
    }
    assert!(plugged.elapsed() < Duration::from_secs(2));
}

#[tokio::test]
async fn a_virtual_interface_rescans_only_the_network() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("core: {sleepInterval: 0}");
    worker.until(|_| true).await;
    machine.remove(GPU);
    machine.write("sys/class/net/veth0/mtu", "1500");
    worker.uevent("net", "/devices/virtual/net/veth0");
    let seen = |report: &Report| set(report, "network.virtual").contains("veth0");
    assert!(has(&*worker.until(seen).await, GPU_LABEL));
    worker.uevent("pci", "/devices/pci0000:00/0000:01:00.0");
    worker.until(|report| !has(report, GPU_LABEL)).await;
}

#[tokio::test]
async fn without_hotplug_events_or_a_config_file_the_clock_does_the_job() {
    let machine = FakeMachine::server();
    let (_, config) = watch::channel(live("core: {sleepInterval: 1ms}"));
    let refused = Err(io::ErrorKind::PermissionDenied.into());
    let reports = follow_with(
        SOURCES,
        refused,
        machine.host(),
        machine.path("state"),
        config,
        super::no_devices(),
    );
    let mut worker = TestWorker {
        reports,
        configs: watch::channel(live("")).0,
        kernel: UnixDatagram::unbound().unwrap(),
    };
    worker.until(|report| has(report, GPU_LABEL)).await;
    machine.remove(GPU);
    worker.until(|report| !has(report, GPU_LABEL)).await;
}

#[tokio::test]
async fn new_rules_never_run_on_the_old_configs_sets() {
    let rule = |sources: &str, feature: &str, name: &str| {
        let term = format!("{{feature: {feature}, matchExpressions: [{name}]}}");
        format!(
            "core: {{featureSources: [{sources}]}}\n\
             sources: {{custom: [{{name: r, labels: {{kept: 'true'}}, matchFeatures: [{term}]}}]}}"
        )
    };
    let machine = FakeMachine::server();
    let mut worker = machine.start(&rule("fake", "fake.flag", "flag_1"));
    worker.until(|_| true).await;
    worker.configure(&rule("kernel", "kernel.loadedmodule", "rdma_ucm"));
    let switched = |report: &Report| set(report, "fake.flag") == "absent";
    worker
        .always_until(|report| has(report, "kept"), switched)
        .await;
}

#[tokio::test]
async fn a_problem_with_the_config_file_is_in_the_report() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("");
    worker.until(|_| true).await;
    worker.configs.send_modify(|live| {
        live.warnings.push("odd key".into());
        live.error = Some("bad\nedit".into());
    });
    let report = worker.until(|report| !report.warnings.is_empty()).await;
    assert_eq!(
        report.warnings,
        [r"the last good config stays: bad\nedit", "odd key"]
    );
}

#[tokio::test]
async fn everything_stops_when_nobody_listens() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("");
    worker.until(|_| true).await;
    drop(worker.reports);
    let stopped = timeout(Duration::from_secs(30), worker.configs.closed());
    stopped.await.unwrap();
}

#[tokio::test]
async fn a_source_that_panics_is_unknown_and_the_others_go_on() {
    const BROKEN: FeatureSource = FeatureSource {
        name: "broken",
        sets: &[SetReader::new("broken.set", |_| panic!("on purpose"))],
        labels: |_, _| Attributes::new(),
    };
    let machine = FakeMachine::server();
    let mut worker = machine.start_with(&[BROKEN, pci::SOURCE], "");
    let report = worker.until(|_| true).await;
    assert_eq!(set(&report, "broken.set"), "unknown");
    assert!(has(&report, GPU_LABEL) && warns(&report, "panicked"));
}

#[tokio::test]
#[expect(
    clippy::await_holding_lock,
    reason = "holding it is what makes the source hang"
)]
async fn a_source_that_hangs_keeps_its_value_costs_one_thread_and_is_used_when_it_answers() {
    static DRIVER: Mutex<()> = Mutex::new(());
    static READS: AtomicUsize = AtomicUsize::new(0);
    const SLOW: FeatureSource = FeatureSource {
        name: "slow",
        sets: &[SetReader::new("slow.set", |_| {
            let reads = READS.fetch_add(1, SeqCst) + 1;
            drop(DRIVER.lock());
            Ok(ReadResult::attributes([(
                "first",
                (reads == 1).to_string(),
            )]))
        })],
        labels: |_, _| Attributes::new(),
    };
    let machine = FakeMachine::server();
    let mut worker = machine.start_with(&[SLOW, pci::SOURCE], "core: {sleepInterval: 0}");
    worker.until(|_| true).await;

    let stuck = DRIVER.lock();
    worker.uevent("module", "/module/slow");
    machine.write("features.d/new", "new\n");
    let report = worker.until(|report| has(report, "new")).await;
    assert_eq!(report.warnings, [""; 0]);
    let report = worker.until(|report| warns(report, "no answer")).await;
    assert_eq!(set(&report, "slow.set"), "first=true");

    machine.remove(GPU);
    worker.configure("core: {sleepInterval: 1s}");
    worker.until(|report| !has(report, GPU_LABEL)).await;
    assert_eq!(READS.load(SeqCst), 2);

    drop(stuck);
    let report = worker.until(|report| report.warnings.is_empty()).await;
    assert_eq!(set(&report, "slow.set"), "first=false");
}
