//! Each kind of GPU fault, from the driver to the Node and the pod.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{GPU, admin::admin, install};
use crate::{
    e2e::{Process, until},
    fake_nvml::{Failure, FakeNvml, Gpu, Health, Machine},
    support::{Lab, NODE},
};

/// The reason for a fault, and how to cause it on one GPU.
type FaultKind = (&'static str, fn(&mut FakeNvml, usize));

const KINDS: [FaultKind; 12] = [
    ("asks for a reset", |nvml, gpu| {
        nvml.change(|it| it.gpus[gpu].recovery_action = Some(4));
    }),
    ("asks for a reboot", |nvml, gpu| {
        nvml.change(|it| it.gpus[gpu].recovery_action = Some(7));
    }),
    ("uncorrected ECC", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).uncorrected_errors = 1);
    }),
    ("row remap", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).remap_failed = true);
    }),
    ("pages are retired", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).retired_pages = 63);
    }),
    ("SRAM", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).sram_threshold_exceeded = true);
    }),
    ("beyond repair", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).unrepairable_memory = true);
    }),
    ("registration", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).fabric_status = 10);
    }),
    ("fabric is unhealthy", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).fabric_health_mask = 0x10);
    }),
    ("NVLink 2 is down", |nvml, gpu| {
        nvml.change(|it| it.health(gpu).links_down = 0b100);
    }),
    ("does not answer", |nvml, gpu| {
        nvml.change(|it| it.gpus[gpu].failures = [("*", Failure::LOST)].into());
    }),
    ("Xid 119", |nvml, gpu| nvml.log_xid(gpu, 119, "Timeout")),
];

async fn condition(lab: &Lab) -> Value {
    let node = lab.node().await;
    let mut conditions = node["status"]["conditions"].as_array().unwrap().iter();
    conditions
        .find(|it| it["type"] == "GPUUnhealthy")
        .cloned()
        .unwrap_or_default()
}

async fn shows(lab: &Lab, text: &str) -> bool {
    condition(lab).await.to_string().contains(text)
}

/// The messages of the Events about unhealthy devices whose object matches `selector`.
async fn events(lab: &Lab, selector: &str) -> Vec<String> {
    let list = lab
        .get(&format!(
            "/api/v1/events?fieldSelector=reason=DeviceUnhealthy,{selector}"
        ))
        .await;
    let events = list["items"].as_array().unwrap().iter();
    events.map(|it| it["message"].to_string()).collect()
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn each_fault_lowers_allocatable_sets_the_condition_names_the_pod_and_ends_by_its_own_test() {
    let lab = Lab::acquire().await;
    let gpu = |slot| Gpu {
        fabric: Some((1, 1)),
        nvlinks: vec![slot ^ 1; 4],
        recovery_action: Some(0),
        ..Gpu::a100(slot)
    };
    let (mut nvml, _) = install(&lab, Machine::new((0..12).map(gpu))).await;
    let master = lab.master(&[]).await;
    let mut worker = Process::start(&mut lab.worker_of(&master));
    lab.pod("trainer", json!({GPU: 12})).await;
    let uid = lab.get("/api/v1/namespaces/default/pods/trainer").await["metadata"]["uid"].take();
    let of_pod = format!("involvedObject.uid={}", uid.as_str().unwrap());
    until("the GPUs are healthy", async || {
        shows(&lab, "NoFault").await
    })
    .await;

    for (gpu, (reason, cause)) in KINDS.into_iter().enumerate() {
        cause(&mut nvml, gpu);
        let began = Instant::now();
        until(reason, async || shows(&lab, reason).await).await;
        let took = began.elapsed();
        eprintln!("{reason}: {took:?}");
        assert!(
            took < Duration::from_secs(10) && shows(&lab, &nvml.uuid(gpu)).await,
            "{reason}: {took:?}"
        );
    }
    lab.until_allocatable(GPU, 0).await;
    let has_all = |messages: Vec<String>, also| {
        KINDS.iter().all(|kind| {
            messages
                .iter()
                .any(|it| it.contains(kind.0) && it.contains(also))
        })
    };
    until("the pod has every Event", async || {
        has_all(events(&lab, &of_pod).await, "this pod holds")
    })
    .await;
    assert!(has_all(
        events(&lab, "involvedObject.kind=Node").await,
        "held by default/trainer"
    ));
    assert_eq!(
        admin(&["gpu", "list", "--unhealthy"])
            .await
            .matches("default/trainer")
            .count(),
        12
    );

    let (before, told) = (condition(&lab).await, events(&lab, &of_pod).await);
    drop(master);
    worker.kill().await;
    let master = lab.master(&[]).await;
    let _worker = Process::start(&mut lab.worker_of(&master));
    let listed = async || {
        admin(&["gpu", "list", "--unhealthy"])
            .await
            .matches("default/trainer")
            .count()
    };
    until("the faults are listed again", async || listed().await == 12).await;
    admin(&["status", "--wait"]).await;
    assert_eq!(
        (condition(&lab).await, events(&lab, &of_pod).await),
        (before, told)
    );

    // Every second fault is repaired, and then the others.
    for (first, left) in [(0, 6), (1, 1)] {
        nvml.change(|machine| {
            for gpu in machine.gpus.iter_mut().skip(first).step_by(2) {
                (gpu.recovery_action, gpu.health) = (Some(0), Some(Health::default()));
                gpu.failures.clear();
            }
        });
        lab.until_allocatable(GPU, 12 - left).await;
        for (gpu, (reason, _)) in KINDS.into_iter().enumerate() {
            let stays = gpu % 2 > first || reason == "Xid 119";
            until(reason, async || shows(&lab, reason).await == stays).await;
        }
    }
    admin(&["gpu", "clear", NODE, "11"]).await;
    lab.until_allocatable(GPU, 12).await;
    until("the GPUs are healthy", async || {
        shows(&lab, "NoFault").await
    })
    .await;

    nvml.log("nvidia-nvswitch1: SXid (PCI:0000:05:00.0): 23001, Fatal, Link 3");
    lab.until_allocatable(GPU, 0).await;
    until("a reboot is asked for", async || {
        shows(&lab, "RebootRequired").await
    })
    .await;
    let kubelets = lab.node().await["status"]["conditions"].take();
    assert!(kubelets.to_string().contains("KubeletReady"), "{kubelets}");
}
