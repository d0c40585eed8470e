//! `nodemark gpu status` on a node with no worker: how NVML is found and read.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::process::Command;

use crate::{
    fake_nvml::{Failure, FakeNvml, Gpu, Machine, Profile},
    support::{nodemark, run, until},
};

pub fn gpu(root: &Path, arguments: &[&str]) -> Command {
    let mut command = nodemark(&["gpu"]);
    command.args(arguments).arg("--host-root").arg(root);
    command
}

pub async fn status(root: &Path) -> Value {
    run(&mut gpu(root, &["status", "-o", "json"])).await.json()
}

fn node(machine: Machine) -> (TempDir, FakeNvml) {
    let root = tempdir().unwrap();
    let nvml = FakeNvml::install(root.path(), machine);
    (root, nvml)
}

/// One field of each device.
fn column(status: &Value, field: &str) -> Value {
    let devices = status["devices"].as_array().unwrap();
    devices.iter().map(|device| device[field].clone()).collect()
}

#[tokio::test]
async fn status_lists_gpus_and_mig_devices_and_leaves_nothing_behind() {
    let sliced = Gpu::a100(1).with_mig(&[Profile::G3_20GB, Profile::G1_5GB_ME]);
    let (root, nvml) = node(Machine::new([Gpu::titan(0), sliced.clone(), Gpu::gb10(2)]));
    let status = status(root.path()).await;
    assert_eq!(status["driverVersion"], "550.54.15");
    assert_eq!(
        column(&status, "index"),
        json!(["0", "1", "1:0", "1:1", "2"])
    );
    assert_eq!(
        column(&status, "memoryMib"),
        json!([12288, 40960, 19968, 4864, null])
    );
    assert_eq!(column(&status, "healthy"), json!(vec![true; 5]));
    assert_eq!(status["devices"][3]["uuid"], sliced.mig_uuid(1));
    assert_eq!(status["devices"][3]["busId"], "0000:0b:00.0");
    assert_eq!(status["warnings"], json!([]));

    let table = run(&mut gpu(root.path(), &["status"])).await.ok();
    let row = table.lines().nth(1).unwrap();
    assert!(
        row.contains("NVIDIA TITAN X (Pascal)") && row.ends_with("healthy"),
        "{table}"
    );
    assert!(!root.path().join("var").exists());
    until("the helpers have ended", async || nvml.holders().is_empty()).await;
}

#[tokio::test]
async fn nvml_is_not_loaded_without_a_usable_gpu_unless_a_library_is_given() {
    let passed_through = Gpu {
        driver: "vfio-pci",
        ..Gpu::a100(0)
    };
    let sound_card = Gpu {
        pci_class: 0x04_03_00,
        ..Gpu::a100(1)
    };
    let (root, nvml) = node(Machine::new([passed_through, sound_card]));
    let stdout = run(&mut gpu(root.path(), &["status"])).await.ok();
    assert_eq!(stdout, "This machine has no NVIDIA GPU.\n");
    assert_eq!(nvml.openers(), [0; 0]);

    let mut command = gpu(root.path(), &["status"]);
    command.arg("--nvml-library").arg(nvml.library());
    assert!(run(&mut command).await.ok().contains(&nvml.uuid(1)));
}

#[tokio::test]
async fn the_library_is_found_through_absolute_links_and_on_the_loaders_path() {
    let (root, nvml) = node(Machine::a100s(1));
    let (usual, moved) = (root.path().join("usr/lib64"), root.path().join("opt"));
    fs::rename(&usual, &moved).unwrap();
    let mut command = gpu(root.path(), &["status"]);
    assert!(
        run(command.env("LD_LIBRARY_PATH", &moved))
            .await
            .ok()
            .contains(&nvml.uuid(0))
    );

    fs::create_dir(usual).unwrap();
    symlink("/opt/libnvidia-ml.so.1", nvml.library()).unwrap();
    assert_eq!(
        column(&status(root.path()).await, "uuid"),
        json!([nvml.uuid(0)])
    );
}

#[tokio::test]
async fn the_library_is_found_where_talos_bottlerocket_jetson_or_the_loaders_cache_has_it() {
    let (root, nvml) = node(Machine::a100s(1));
    let mut folder = root.path().join("usr/lib64");
    let mut move_to = |path: &str| {
        let target = root.path().join(path);
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::rename(&folder, &target).unwrap();
        folder = target;
    };
    for path in [
        "usr/local/glibc/usr/lib",
        "usr/lib/nvidia/tesla",
        "usr/lib/aarch64-linux-gnu/nvidia",
    ] {
        move_to(path);
        assert_eq!(
            column(&status(root.path()).await, "uuid"),
            json!([nvml.uuid(0)]),
            "{path}"
        );
    }
    move_to("opt/driver");
    let failed = run(&mut gpu(root.path(), &["status"])).await;
    failed.fails(
        1,
        &[
            "ld.so.cache",
            root.path().to_str().unwrap(),
            "nvidiaDriverRoot",
        ],
    );
    fs::create_dir(root.path().join("etc")).unwrap();
    fs::write(
        root.path().join("etc/ld.so.cache"),
        "\0/opt/driver/libnvidia-ml.so.1\0",
    )
    .unwrap();
    assert_eq!(
        column(&status(root.path()).await, "uuid"),
        json!([nvml.uuid(0)])
    );
}

#[tokio::test]
async fn tegra_and_wsl_get_a_warning_where_other_machines_without_a_gpu_get_none() {
    for (file, expected) in [
        ("etc/nv_tegra_release", "a Tegra machine"),
        ("dev/dxg", "a WSL machine"),
    ] {
        let (root, _nvml) = node(Machine::new([]));
        assert_eq!(status(root.path()).await["warnings"], json!([]));
        fs::create_dir(root.path().join("etc")).unwrap();
        fs::write(root.path().join(file), "").unwrap();
        assert!(
            status(root.path()).await["warnings"]
                .to_string()
                .contains(expected)
        );
    }
}

#[tokio::test]
async fn a_driver_that_lacks_the_newer_functions_still_works() {
    let (root, nvml) = node(Machine::a100s(2));
    nvml.remove_symbols(&[
        "nvmlDeviceGetMigMode",
        "nvmlDeviceGetGpuFabricInfo",
        "nvmlDeviceGetGpuFabricInfoV",
        "nvmlDeviceGetRemappedRows",
        "nvmlDeviceGetSramEccErrorStatus",
        "nvmlDeviceGetUnrepairableMemoryFlag_v1",
        "nvmlDeviceGetCurrentClocksEventReasons",
        "nvmlDeviceGetFieldValues",
        "nvmlDeviceGetNvLinkState",
        "nvmlEventSetWait_v2",
    ]);
    assert_eq!(
        column(&status(root.path()).await, "healthy"),
        json!([true, true])
    );

    nvml.remove_symbols(&["nvmlInit_v2"]);
    let failed = run(&mut gpu(root.path(), &["status"])).await;
    failed.fails(1, &["nvmlInit_v2: the library lacks this function"]);
}

#[tokio::test]
async fn when_nvml_cannot_be_used_the_gpus_are_unknown_and_the_cause_is_named() {
    let (root, mut nvml) = node(Machine::new([Gpu::a100(0).with_mig(&[Profile::G7_40GB])]));
    let status = async || run(&mut gpu(root.path(), &["status"])).await;
    nvml.change(|machine| machine.privileged = false);
    status()
        .await
        .fails(1, &["unknown", "GpuInstanceById", "privileged"]);
    nvml.change(|machine| machine.failures = [("Init", Failure::Crash)].into());
    status()
        .await
        .fails(1, &["the helper ended with exit status: 70"]);
    nvml.change(|machine| machine.failures = [("Init", Failure::NO_DRIVER)].into());
    status().await.fails(1, &["the driver is not loaded"]);

    fs::write(nvml.library(), "not a library").unwrap();
    let bus = root.path().join("sys/bus/pci/devices");
    fs::remove_dir_all(&bus).unwrap();
    fs::write(bus, "").unwrap();
    status().await.fails(
        1,
        &[
            "libnvidia-ml.so.550.54.15",
            "cannot read",
            "sys/bus/pci/devices",
        ],
    );
}

#[tokio::test]
async fn one_bad_gpu_does_not_hide_the_others() {
    let (root, mut nvml) = node(Machine::a100s(6));
    nvml.change(|machine| {
        machine.gpus[0].failures.insert("*", Failure::HangForever);
        machine.gpus[1].failures.insert("*", Failure::LOST);
        machine.gpus[2]
            .failures
            .insert("RegisterEvents", Failure::UNKNOWN);
        machine.gpus[3].recovery_action = Some(1);
        machine.gpus[4]
            .failures
            .insert("RegisterEvents", Failure::NOT_SUPPORTED);
        machine.gpus[5]
            .failures
            .insert("GpuFabricInfoV", Failure::UNKNOWN);
    });
    let status = status(root.path()).await;
    assert_eq!(column(&status, "index"), json!(["2", "3", "4", "5"]));
    assert_eq!(
        column(&status, "reason"),
        json!([
            "cannot listen for Xids",
            "the driver asks for a reset",
            null,
            null
        ])
    );
    assert_eq!(status["warnings"][0], "GPU 0: a call into NVML hangs");
    assert!(
        status["warnings"][1]
            .as_str()
            .unwrap()
            .contains("the GPU is lost")
    );
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU, its driver and nvidia-smi"]
async fn real_gpus_match_nvidia_smi() {
    let smi = async |arguments: &[&str]| run(Command::new("nvidia-smi").args(arguments)).await.ok();
    let state = tempdir().unwrap();
    let mut command = gpu(Path::new("/"), &["status", "-o", "json"]);
    command.arg("--state-dir").arg(state.path());
    command.envs(std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
    let status = run(&mut command).await.json();
    // A container may be kept from the kernel log, and from some of the machine's GPUs.
    let mut warnings = status["warnings"].as_array().unwrap().iter();
    assert!(
        warnings.all(|it| it.to_string().contains("kernel log")),
        "{status}"
    );
    let mut faults = status["faults"].as_array().unwrap().iter();
    assert!(faults.all(|it| it["check"] == "Unlisted"), "{status}");
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let devices = status["devices"].as_array().unwrap();
    assert!(
        devices.iter().all(|device| device["healthy"] == true),
        "{status}"
    );

    let listing = smi(&["-L"]).await;
    let uuids = listing
        .lines()
        .filter_map(|line| line.split_once("(UUID: ")?.1.strip_suffix(')'));
    assert_eq!(column(&status, "uuid"), json!(uuids.collect::<Vec<_>>()));

    let query = "--query-gpu=index,uuid,name,pci.bus_id,memory.total,driver_version";
    let theirs = smi(&[query, "--format=csv,noheader,nounits"]).await;
    let gpus = devices
        .iter()
        .filter(|device| !text(&device["index"]).contains(':'));
    let ours = gpus.map(|gpu| {
        let [index, uuid, name, bus] =
            ["index", "uuid", "name", "busId"].map(|key| text(&gpu[key]));
        let memory = gpu["memoryMib"]
            .as_u64()
            .map_or("[N/A]".into(), |mib| mib.to_string());
        let (bus, driver) = (bus.to_uppercase(), text(&status["driverVersion"]));
        format!("{index}, {uuid}, {name}, {bus:0>16}, {memory}, {driver}")
    });
    assert_eq!(ours.collect::<Vec<_>>(), theirs.lines().collect::<Vec<_>>());

    for gpu in devices.iter().filter(|it| !it["readings"].is_null()) {
        let id = format!("--id={}", text(&gpu["uuid"]));
        assert_readings_match(
            &gpu["readings"],
            &smi(&["-q", &id]).await,
            &smi(&["nvlink", "-s", "-i", &text(&gpu["uuid"])]).await,
        );
    }
}

/// Compares each health query with `nvidia-smi -q`, and with its list of `links`. Where that has a
/// value, so must we; the counters of links and clocks move, so only that is checked of them.
fn assert_readings_match(readings: &Value, report: &str, links: &str) {
    // The first value of `key` after the heading `section`.
    let theirs = |section: &str, key: &str| {
        let mut rows = report
            .lines()
            .map(str::trim)
            .skip_while(|line| !line.starts_with(section));
        let value = rows
            .find_map(|line| line.split_once(" : ").filter(|it| it.0.trim() == key))?
            .1;
        (value != "N/A").then(|| value.to_owned())
    };
    let (no, zero) = (json!(false), json!(0));
    for (section, key, healthy, ours, expected) in [
        (
            "GPU",
            "GPU Recovery Action",
            "None",
            "/recoveryAction",
            &zero,
        ),
        (
            "Volatile",
            "DRAM Uncorrectable",
            "0",
            "/uncorrectedErrors",
            &zero,
        ),
        (
            "Remapped Rows",
            "Remapping Failure Occurred",
            "No",
            "/rowRemaps/failed",
            &no,
        ),
        ("Remapped Rows", "Pending", "No", "/rowRemaps/pending", &no),
        (
            "Retired Pages",
            "Pending Page Blacklist",
            "No",
            "/retirementPending",
            &no,
        ),
        (
            "Aggregate",
            "SRAM Threshold Exceeded",
            "No",
            "/sramThresholdExceeded",
            &no,
        ),
        (
            "ECC Errors",
            "Unrepairable Memory",
            "No",
            "/unrepairableMemory",
            &no,
        ),
        ("Fabric", "State", "Completed", "/fabric/state", &json!(3)),
        ("Fabric", "Status", "Success", "/fabric/status", &zero),
    ] {
        if let Some(value) = theirs(section, key) {
            assert_eq!(
                (value.as_str(), readings.pointer(ours)),
                (healthy, Some(expected)),
                "{key}"
            );
        }
    }
    for (section, key, ours) in [
        ("Retired Pages", "Double Bit ECC", "retiredPages"),
        ("PCI", "Replays Since Reset", "pcieReplays"),
        ("Clocks", "HW Slowdown", "clockEvents"),
    ] {
        assert!(
            theirs(section, key).is_none() || readings[ours].is_u64(),
            "{key}: {readings}"
        );
    }
    let up = readings["nvlinks"]["up"].as_u64().unwrap_or(0).count_ones();
    assert_eq!(up as usize, links.matches("GB/s").count(), "{links}");
    assert_eq!(
        readings["nvlinkErrors"].as_u64().unwrap_or(0),
        0,
        "{readings}"
    );
}
