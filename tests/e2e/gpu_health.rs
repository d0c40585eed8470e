//! The health of a worker's GPUs through faults, hangs and restarts. The master never answers in
//! these tests.

use std::{collections::BTreeMap, fs, net::TcpListener, path::PathBuf, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::{process::Command, time::Instant};

use crate::{
    fake_nvml::{Failure, FakeNvml, Gpu, Machine, Mig, Profile},
    gpu_status::{gpu, status},
    support::{Output, Process, http_get, nodemark, run, until, until_equal},
};

struct GpuMachine {
    root: TempDir,
    nvml: FakeNvml,
    master: TcpListener,
}

impl GpuMachine {
    fn new(machine: Machine) -> Self {
        let root = tempdir().unwrap();
        let nvml = FakeNvml::install(root.path(), machine);
        let master = TcpListener::bind("127.0.0.1:0").unwrap();
        Self { root, nvml, master }
    }

    fn command(&self) -> Command {
        let master = format!("--master={}", self.master.local_addr().unwrap());
        let mut command = nodemark(&["worker", &master, "--node-name=n0", "--log-format=json"]);
        command
            .args(["--http-listen=127.0.0.1:0", "--host-root"])
            .arg(self.root.path());
        command.env("MIG_STRATEGY", "mixed");
        command
    }

    async fn start(&self) -> Worker {
        Worker::start(&mut self.command()).await
    }

    fn file(&self, name: &str) -> PathBuf {
        self.root.path().join("var/lib/nodemark/n0").join(name)
    }

    /// The GPUs of the saved inventory, which is what labels are made from.
    fn gpus(&self) -> Value {
        let saved = fs::read(self.file("gpus.json")).unwrap_or_default();
        serde_json::from_slice::<Value>(&saved).unwrap_or_default()["saved"]["inventory"]["gpus"]
            .take()
    }

    async fn clear(&self, uuid: &[&str]) -> Output {
        run(gpu(self.root.path(), &["clear"]).args(uuid)).await
    }
}

struct Worker {
    process: Process,
    port: u16,
}

impl Worker {
    async fn start(command: &mut Command) -> Self {
        let process = Process::start(command);
        let port = process.port("--http-listen").await;
        Self { process, port }
    }

    /// Waits until exactly these resources are advertised, each with these numbers of healthy and
    /// unhealthy devices.
    async fn until_advertises(&self, expected: &[(&str, [u32; 2])]) {
        let expected = expected
            .iter()
            .map(|&(name, counts)| (name.to_owned(), counts))
            .collect();
        until_equal("the devices on offer", &expected, async || {
            let mut advertised = BTreeMap::<_, [u32; 2]>::new();
            let metrics = http_get(self.port, "/metrics").await.1;
            for line in metrics
                .lines()
                .filter(|line| line.contains("plugin_devices{") && line.contains("healthy"))
            {
                let parts: Vec<_> = line.split(['"', ' ']).collect();
                let counts = advertised
                    .entry(parts[1].replace("nvidia.com/", ""))
                    .or_default();
                counts[usize::from(parts[3] == "unhealthy")] = parts[5].parse().unwrap();
            }
            advertised.retain(|_, counts| *counts != [0, 0]);
            advertised
        })
        .await;
    }

    async fn until_gpus(&self, healthy: u32, unhealthy: u32) {
        self.until_advertises(&[("gpu", [healthy, unhealthy])])
            .await;
    }

    /// The device and the reason for each time that the worker took a device out of service.
    fn outages(&self) -> Vec<(String, String)> {
        let log = self.process.log();
        let lines = log
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let outages = lines.filter(|line| line["message"] == "out of service");
        outages
            .map(|line| (text(&line["device"]), text(&line["reason"])))
            .collect()
    }
}

#[tokio::test]
async fn a_gpu_that_falls_off_the_bus_stays_missing_after_a_reboot_until_it_is_cleared() {
    let mut node = GpuMachine::new(Machine::a100s(8));
    let mut worker = node.start().await;
    worker.until_gpus(8, 0).await;
    let (gpus, lost) = (node.gpus(), node.nvml.uuid(3));
    node.nvml.lose(3);
    worker.until_gpus(7, 1).await;
    worker
        .process
        .until_logged("Xid 79: fell off the bus")
        .await;
    assert!(worker.outages().iter().all(|(device, _)| *device == lost));
    assert_eq!(node.gpus(), gpus);

    worker.process.kill().await;
    until("the helper has died with the worker", async || {
        node.nvml.holders().is_empty()
    })
    .await;
    node.nvml.change(|machine| drop(machine.gpus.remove(3)));
    let mut worker = node.start().await;
    worker.until_gpus(7, 1).await;

    worker.process.kill().await;
    node.nvml.reboot();
    let worker = node.start().await;
    worker.until_gpus(7, 1).await;
    let reason = "missing from the PCI bus, which has 7 of 8 GPUs";
    assert_eq!(worker.outages(), [(lost.clone(), reason.into())]);
    node.clear(&[&lost]).await.ok();
    worker.until_gpus(7, 0).await;
}

#[tokio::test]
async fn a_gpu_that_only_the_bus_shows_is_a_fault_until_it_is_cleared() {
    let node = GpuMachine::new(Machine::a100s(2));
    let (bus, address) = (node.root.path().join("sys/bus/pci/devices"), "0000:c3:00.0");
    fs::create_dir(bus.join(address)).unwrap();
    for file in ["vendor", "class", "device"] {
        fs::copy(
            bus.join("0000:07:00.0").join(file),
            bus.join(address).join(file),
        )
        .unwrap();
    }
    let mut worker = node.start().await;
    worker.until_gpus(2, 0).await;
    let reason = "on the PCI bus, but NVML does not find it";
    assert_eq!(worker.outages(), [(address.into(), reason.into())]);
    assert_eq!(
        status(node.root.path()).await["faults"][0]["repair"],
        "inspect"
    );

    assert!(node.clear(&[address]).await.ok().contains(reason));
    worker
        .process
        .until_logged("no longer out of service")
        .await;
    worker.process.kill().await;
    let worker = node.start().await;
    worker.until_gpus(2, 0).await;
    assert_eq!(worker.outages(), []);
}

#[tokio::test]
async fn the_kernel_log_gives_the_xids_that_nvml_missed_and_each_counts_once() {
    let mut node = GpuMachine::new(Machine::a100s(4));
    let mut worker = node.start().await;
    worker.until_gpus(4, 0).await;
    node.nvml
        .log_xid(0, 145, "RLW_CTRL Nonfatal XC0 i0 Link 00");
    node.nvml.xid(0, 145);
    node.nvml.log_xid(
        1,
        48,
        "pid=7, name=train, An uncorrectable double bit error",
    );
    node.nvml.xid(1, 48);
    node.nvml
        .log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20009, Non-fatal, Link 28");
    // NVML delivers a GPU's events in order, so once this one is counted, the others have been.
    for gpu in [0, 1] {
        node.nvml.xid(gpu, 13);
    }
    let counted = async |worker: &Worker| {
        let metrics = http_get(worker.port, "/metrics").await.1;
        let series = metrics
            .lines()
            .filter_map(|line| line.split_once("\",xid="));
        let mut counts: Vec<_> = series
            .map(|(_, rest)| rest.replace(['"', '}'], ""))
            .collect();
        counts.sort();
        counts.join(", ")
    };
    until_equal("the Xids", &"13 1, 13 1, 145 1, 48 1".into(), async || {
        counted(&worker).await
    })
    .await;
    worker.until_gpus(3, 1).await;
    worker
        .process
        .until_logged("an NVSwitch has had SXid 20009")
        .await;
    let gauge = format!("gpu_healthy{{uuid=\"{}\"}} 0", node.nvml.uuid(1));
    assert!(http_get(worker.port, "/metrics").await.1.contains(&gauge));
    node.clear(&[]).await.ok();
    worker.until_gpus(4, 0).await;

    worker.process.kill().await;
    node.nvml
        .log_xid(2, 119, "Timeout after 6s of waiting for RPC response");
    let worker = node.start().await;
    worker.until_gpus(3, 1).await;
    assert_eq!(
        worker.outages(),
        [(node.nvml.uuid(2), "Xid 119: GSP firmware failed".into())]
    );
    assert_eq!(counted(&worker).await, "119 1");
}

#[tokio::test]
async fn without_a_kernel_log_there_is_a_warning_and_the_other_checks_go_on() {
    let mut node = GpuMachine::new(Machine::new([
        Gpu::a100(0),
        Gpu::a100(1).with_mig(&[Profile::G7_40GB]),
    ]));
    fs::remove_file(node.root.path().join("dev/kmsg")).unwrap();
    node.nvml.change(|machine| {
        machine.health(0).clock_events = 0x40;
        machine.health(1).remap_failed = true;
    });
    let worker = node.start().await;
    worker
        .until_advertises(&[("gpu", [1, 0]), ("mig-7g.40gb", [0, 1])])
        .await;
    for warning in ["cannot read the kernel log", "GPU 0: hardware slowdown"] {
        worker.process.until_logged(warning).await;
    }
}

#[tokio::test]
async fn with_cdi_a_gpu_is_offered_only_once_its_device_nodes_are_there() {
    let mut node = GpuMachine::new(Machine::a100s(2));
    let dev = node.root.path().join("dev");
    fs::remove_file(dev.join("nvidia1")).unwrap();
    let worker = Worker::start(node.command().env("DEVICE_LIST_STRATEGY", "cdi-cri")).await;
    worker.until_gpus(1, 1).await;
    assert!(
        worker.outages()[0]
            .1
            .starts_with("the host has no /dev/nvidia1")
    );
    fs::remove_file(dev.join("nvidia-uvm")).unwrap();
    worker.until_gpus(0, 2).await;
    node.nvml.change(|_| {});
    worker.until_gpus(2, 0).await;
}

#[tokio::test]
async fn a_fault_outlives_the_worker_until_a_clear_a_reset_or_a_reboot() {
    let mut node = GpuMachine::new(Machine::a100s(4));
    let mut worker = node.start().await;
    worker.until_gpus(4, 0).await;
    for (gpu, xid) in [(0, 94), (0, 13), (1, 48), (2, 119), (3, 95)] {
        node.nvml.xid(gpu, xid);
    }
    worker.until_gpus(1, 3).await;
    worker
        .process
        .until_logged("Xid 94: contained memory error")
        .await;
    worker.process.kill().await;

    let faults = status(node.root.path()).await["faults"].take();
    assert_eq!(faults[0]["device"], node.nvml.uuid(1));
    assert_eq!(faults[0]["reason"], "Xid 48: double-bit memory error");
    assert!(
        node.clear(&[&node.nvml.uuid(1)])
            .await
            .ok()
            .contains("Xid 48")
    );
    node.clear(&["GPU-typo"])
        .await
        .fails(1, &["GPU-typo", "gpu status"]);

    node.nvml
        .change(|machine| machine.gpus[2].recovery_action = Some(1));
    let mut worker = node.start().await;
    worker.until_gpus(2, 2).await;
    node.nvml
        .change(|machine| machine.gpus[2].recovery_action = Some(0));
    worker.until_gpus(3, 1).await;

    worker.process.kill().await;
    node.nvml.reboot();
    node.start().await.until_gpus(4, 0).await;
}

#[tokio::test]
async fn a_fault_affects_every_replica_but_only_the_mig_instance_that_it_names() {
    let sliced = Gpu::a100(2).with_mig(&[Profile::G3_20GB; 2]);
    let mut node = GpuMachine::new(Machine::new([Gpu::a100(0), Gpu::a100(1), sliced.clone()]));
    let config = node.root.path().join("config.yaml");
    fs::write(
        &config,
        "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 3}]}}",
    )
    .unwrap();
    let mut command = node.command();
    command
        .env("CONFIG_FILE", config)
        .env("DP_DISABLE_HEALTHCHECKS", "119");
    let worker = Worker::start(&mut command).await;
    worker
        .until_advertises(&[("gpu", [6, 0]), ("mig-3g.20gb", [2, 0])])
        .await;

    node.nvml.double_bit_ecc_error(0);
    node.nvml.mig_xid(2, 0, 119);
    node.nvml.mig_xid(2, 1, 95);
    worker
        .until_advertises(&[("gpu", [3, 3]), ("mig-3g.20gb", [1, 1])])
        .await;
    assert!(
        worker
            .outages()
            .iter()
            .any(|(device, _)| *device == sliced.mig_uuid(1))
    );
    node.nvml.xid(2, 120);
    worker
        .until_advertises(&[("gpu", [3, 3]), ("mig-3g.20gb", [0, 2])])
        .await;

    node.clear(&[&sliced.uuid]).await.ok();
    worker
        .until_advertises(&[("gpu", [3, 3]), ("mig-3g.20gb", [2, 0])])
        .await;
}

#[tokio::test]
async fn while_nvml_hangs_all_gpus_are_unhealthy_and_the_inventory_stays() {
    let mut node = GpuMachine::new(Machine::a100s(2));
    let mut worker = node.start().await;
    worker.until_gpus(2, 0).await;
    let gpus = node.gpus();
    node.nvml
        .change(|machine| machine.failures = [("MemoryInfo", Failure::HangForever)].into());
    worker.until_gpus(0, 2).await;
    // Xids are still received while a probe hangs.
    node.nvml.xid(1, 119);
    let is_recorded = async || {
        fs::read_to_string(node.file("gpu-faults.json")).is_ok_and(|it| it.contains(": 119"))
    };
    until("the fault is recorded", is_recorded).await;
    assert!(node.clear(&[]).await.ok().contains("Xid 119"));
    // The calls that hang never return, so recovery needs a new helper process.
    node.nvml.change(|machine| machine.failures.clear());
    worker.until_gpus(2, 0).await;
    until("the old helper is gone", async || {
        node.nvml.holders().len() == 1
    })
    .await;

    worker.process.kill().await;
    node.nvml
        .change(|machine| machine.failures = [("Init", Failure::Hang)].into());
    let worker = node.start().await;
    worker.until_gpus(0, 2).await;
    assert_eq!(worker.outages()[0].1, "NVML does not answer");
    assert_eq!(node.gpus(), gpus);
    node.nvml.change(|machine| machine.failures.clear());
    worker.until_gpus(2, 0).await;
}

#[tokio::test]
async fn a_slow_start_of_nvml_takes_no_gpu_out_of_service() {
    let mut node = GpuMachine::new(Machine::a100s(2));
    let mut worker = node.start().await;
    worker.until_gpus(2, 0).await;
    worker.process.kill().await;
    (node.nvml).change(|machine| machine.failures = [("Init", Failure::Hang)].into());
    let worker = node.start().await;
    // The report does not wait for NVML, but the device plugin does.
    worker.process.until_logged("as they were last seen").await;
    worker.until_advertises(&[]).await;
    node.nvml.change(|machine| machine.failures.clear());
    worker.until_gpus(2, 0).await;
    assert_eq!(worker.outages(), []);
}

#[tokio::test]
async fn gpus_are_served_in_a_sandbox_that_shows_no_pci_device_and_has_no_events() {
    let mut node = GpuMachine::new(Machine::a100s(1));
    (node.nvml).change(|machine| machine.failures = [("EventSetCreate", Failure::UNKNOWN)].into());
    fs::remove_dir_all(node.root.path().join("sys/bus/pci")).unwrap();
    let worker = node.start().await;
    worker.until_gpus(1, 0).await;
    worker.process.until_logged("Xids are not seen").await;
}

#[tokio::test]
async fn gpus_are_served_whatever_the_pci_label_config_is() {
    let node = GpuMachine::new(Machine::a100s(1));
    let config = node.root.path().join("worker.yaml");
    let fields = "sources: {pci: {deviceLabelFields: [device], deviceClassWhitelist: ['02']}}";
    fs::write(&config, fields).unwrap();
    let worker = Worker::start(node.command().arg("--config").arg(config)).await;
    worker.until_gpus(1, 0).await;
}

#[tokio::test]
async fn gkes_driver_is_found_where_gke_puts_it() {
    let node = GpuMachine::new(Machine::a100s(1));
    let driver = node.root.path().join("home/kubernetes/bin/nvidia");
    fs::create_dir_all(&driver).unwrap();
    fs::rename(node.root.path().join("usr/lib64"), driver.join("lib64")).unwrap();
    let worker = Worker::start(node.command().arg("--gke")).await;
    worker.until_gpus(1, 0).await;
    let is_healthy = async || status(node.root.path()).await["devices"][0]["healthy"] == true;
    until("`gpu status` finds it without the flag", is_healthy).await;
}

#[tokio::test]
async fn one_hung_gpu_leaves_the_others_healthy_even_if_it_hangs_each_new_helper() {
    let mut node = GpuMachine::new(Machine::a100s(8));
    let worker = node.start().await;
    worker.until_gpus(8, 0).await;
    node.nvml.change(|machine| {
        machine.gpus[5].failures.insert("*", Failure::HangForever);
        machine.failures.insert("Init", Failure::Hang);
    });
    worker.until_gpus(7, 1).await;
    until("another helper is tried", async || {
        node.nvml.openers().len() == 2
    })
    .await;
    node.nvml.change(|machine| {
        machine.gpus[5].failures.clear();
        machine.failures.clear();
    });
    worker.until_gpus(8, 0).await;
    assert_eq!(
        worker.outages(),
        [(node.nvml.uuid(5), "the GPU does not answer".into())]
    );
}

#[tokio::test]
async fn a_new_helper_that_waits_for_one_hung_gpu_leaves_the_others_healthy() {
    let mut node = GpuMachine::new(Machine::a100s(2));
    let worker = node.start().await;
    worker.until_gpus(2, 0).await;
    (node.nvml).change(|machine| machine.gpus[1].failures = [("*", Failure::HangForever)].into());
    kill_process(Pid::from_raw(node.nvml.holders()[0]).unwrap(), Signal::KILL).unwrap();
    // This is logged only after the helper's first round of probes.
    worker
        .process
        .until_logged("GPU 1: a call into NVML hangs")
        .await;
    worker.until_gpus(1, 1).await;
    let outage = (node.nvml.uuid(1), "the GPU does not answer".into());
    assert_eq!(worker.outages(), [outage]);
}

#[tokio::test]
async fn a_killed_helper_or_a_failed_query_changes_neither_health_nor_inventory() {
    let fabric = Some((0xab << 120 | 0xcd, 7));
    let mut node = GpuMachine::new(Machine::a100s(3));
    node.nvml.change(|machine| machine.gpus[0].fabric = fabric);
    let worker = node.start().await;
    worker.until_gpus(3, 0).await;
    let mut gpus = node.gpus();
    assert_eq!(gpus[0]["clique"], "ab000000-0000-0000-0000-0000000000cd.7");
    let link = |to| &gpus[0]["links"][node.nvml.uuid(to)];
    assert_eq!(*link(1), json!({"nvlinks": 12, "ancestor": "oneSwitch"}));
    assert_eq!(*link(2), json!({"nvlinks": 0, "ancestor": "numaNode"}));
    assert_eq!(
        [
            &gpus[2]["pciClass"],
            &gpus[2]["numaNode"],
            &gpus[2]["minor"]
        ],
        [0x03_02_00, 0, 2]
    );

    node.nvml.change(|machine| {
        for call in [
            "GpuFabricInfoV",
            "CudaComputeCapability",
            "MinorNumber",
            "NvLinkState",
        ] {
            machine.failures.insert(call, Failure::UNKNOWN);
        }
    });
    kill_process(Pid::from_raw(node.nvml.holders()[0]).unwrap(), Signal::KILL).unwrap();
    until("a new helper runs", async || node.nvml.openers().len() == 2).await;
    node.nvml
        .change(|machine| machine.gpus[0].name = "renamed".into());
    gpus[0]["name"] = "renamed".into();
    until_equal("the inventory", &gpus, async || node.gpus()).await;
    assert_eq!(worker.outages(), []);
}

#[tokio::test]
async fn a_new_driver_gpu_or_mig_layout_is_noticed_within_ten_seconds() {
    let mut node = GpuMachine::new(Machine::new([]));
    node.nvml
        .change(|machine| machine.failures = [("Init", Failure::NO_DRIVER)].into());
    let worker = node.start().await;
    node.nvml.change(|machine| machine.gpus.push(Gpu::a100(0)));
    until("NVML is tried twice", async || {
        node.nvml.openers().len() >= 2
    })
    .await;

    let mut notices = async |change: fn(&mut Machine), advertised: &[(&str, [u32; 2])]| {
        node.nvml.change(change);
        let start = Instant::now();
        worker.until_advertises(advertised).await;
        assert!(
            start.elapsed() < Duration::from_secs(10),
            "{advertised:?} took {:?}",
            start.elapsed()
        );
    };
    notices(|machine| machine.failures.clear(), &[("gpu", [1, 0])]).await;
    notices(
        |machine| {
            machine
                .gpus
                .push(Gpu::a100(1).with_mig(&[Profile::G1_5GB; 7]));
        },
        &[("gpu", [1, 0]), ("mig-1g.5gb", [7, 0])],
    )
    .await;
    notices(
        |machine| machine.gpus[1].mig = Mig::Enabled(vec![Profile::G2_10GB, Profile::G1_5GB_ME]),
        &[
            ("gpu", [1, 0]),
            ("mig-2g.10gb", [1, 0]),
            ("mig-1g.5gb.me", [1, 0]),
        ],
    )
    .await;
    assert_eq!(worker.outages(), []);
    notices(
        |machine| drop(machine.gpus.pop()),
        &[
            ("gpu", [1, 0]),
            ("mig-2g.10gb", [0, 1]),
            ("mig-1g.5gb.me", [0, 1]),
        ],
    )
    .await;

    node.clear(&[]).await.ok();
    worker.until_gpus(1, 0).await;
}

#[tokio::test]
async fn a_damaged_or_newer_fault_file_puts_no_gpu_back_in_service() {
    let mut node = GpuMachine::new(Machine::a100s(3));
    let (first, second) = (node.start().await, node.start().await);
    for worker in [&first, &second] {
        worker.until_gpus(3, 0).await;
    }
    node.nvml.xid(0, 48);
    for worker in [&first, &second] {
        worker.until_gpus(2, 1).await;
    }
    let file = node.file("gpu-faults.json");
    // Take the lock as every writer must, or a worker could overwrite this file with its own.
    let replace = |content: &str| {
        let lock = fs::File::create(node.file("gpu-faults.lock")).unwrap();
        lock.lock().unwrap();
        fs::write(node.file("draft"), content).unwrap();
        fs::rename(node.file("draft"), &file).unwrap();
    };
    replace("{\"version\": 1, \"faults\": [{");
    let is_repaired =
        async || fs::read_to_string(&file).is_ok_and(|text| text.contains("\"xid\": 48"));
    until("the file is written anew", is_repaired).await;
    let shown = status(node.root.path()).await;
    assert_eq!(shown["faults"].as_array().unwrap().len(), 1);
    assert!(
        shown["warnings"][0]
            .as_str()
            .unwrap()
            .contains("gpu-faults.damaged")
    );

    let newer = "{\"version\": 2}";
    replace(newer);
    node.nvml.xid(1, 95);
    node.clear(&[])
        .await
        .fails(1, &["has version 2", "upgrade"]);
    for worker in [&first, &second] {
        worker.until_gpus(1, 2).await;
        assert!(!worker.process.log().contains("no longer out of service"));
    }
    assert_eq!(fs::read_to_string(&file).unwrap(), newer);
}

#[tokio::test]
async fn in_labels_only_mode_nvml_is_open_only_while_it_is_read() {
    let mut node = GpuMachine::new(Machine::a100s(1));
    let worker = Worker::start(node.command().arg("--nvidia-labels-only")).await;
    for count in [1, 2] {
        node.nvml.change(|machine| *machine = Machine::a100s(count));
        let saved = async || node.gpus().as_array().map(Vec::len);
        until_equal("the GPUs", &Some(count.into()), saved).await;
        until("NVML is closed", async || node.nvml.holders().is_empty()).await;
    }
    assert_eq!(worker.outages(), []);
}
