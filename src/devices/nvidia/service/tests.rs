//! The service between a stand-in for the helper's pod and one for the master.

use std::collections::BTreeMap;

use clap::{Args, FromArgMatches};
use tempfile::{TempDir, tempdir};
use tokio::{
    io::AsyncWriteExt,
    net::UnixListener,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::*;
use crate::{
    api::v1::{DeviceHealth, GpuList, NodeSettings},
    devices::{
        holders::{AssignmentSender, Assignments},
        nvidia::{
            monitor::clear,
            nvml::protocol::{DriverInfo, GpuEvent, GpuSample, HelperMessage},
            samples::{a100, machine, put},
        },
        provider::Latest,
        resource::{Offer, Resources},
    },
};

/// Two GPUs of three replicas each.
struct ServiceFixture {
    root: TempDir,
    /// An Xid of the first GPU, which goes out with the next probes.
    xid: watch::Sender<Option<u64>>,
    _helper: AbortOnDropHandle<()>,
}

struct Channels {
    offer: Offer,
    findings: Latest<DeviceFindings>,
    health: Latest<DeviceHealth>,
    list: Latest<GpuList>,
}

fn helper_messages(xid: Option<u64>) -> Vec<HelperMessage> {
    let driver = DriverInfo {
        version: "550".into(),
        cuda_version: None,
        gpu_count: 2,
    };
    let probes = machine([a100(), a100()]).gpus.into_iter().map(|gpu| {
        let index = gpu.index;
        let result = Ok(Box::new(GpuSample {
            gpu,
            ..GpuSample::default()
        }));
        HelperMessage::Probe { index, result }
    });
    let event = xid.map(|_| {
        HelperMessage::Event(GpuEvent {
            gpu: "GPU-0".into(),
            xid,
            gpu_instance: None,
            compute_instance: None,
        })
    });
    let opening = [
        HelperMessage::Opened(driver),
        HelperMessage::Links(Vec::new()),
    ];
    opening.into_iter().chain(probes).chain(event).collect()
}

impl ServiceFixture {
    fn new() -> Self {
        let root = tempdir().unwrap();
        let config = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 3}]}}";
        put(root.path(), "config", config);
        for (file, value) in [("vendor", "0x10de"), ("class", "0x030200")] {
            put(
                root.path(),
                &format!("sys/bus/pci/devices/gpu/{file}"),
                value,
            );
        }
        let listener = UnixListener::bind(root.path().join("socket")).unwrap();
        let xid = watch::Sender::new(None);
        let pending = xid.clone();
        let helper = tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let line = |it| serde_json::to_string(&it).unwrap() + "\n";
                let round = || {
                    helper_messages(pending.send_replace(None))
                        .into_iter()
                        .map(line)
                };
                while (stream
                    .write_all(round().collect::<String>().as_bytes())
                    .await)
                    .is_ok()
                {
                    sleep(Duration::from_millis(100)).await;
                }
            }
        });
        Self {
            root,
            xid,
            _helper: AbortOnDropHandle::new(helper),
        }
    }

    async fn start(
        &self,
        worker_mode: WorkerMode,
    ) -> (Channels, watch::Sender<Option<NodeSettings>>) {
        let root = self.root.path();
        let flags = [
            "worker".into(),
            format!("--nvml-socket={}/socket", root.display()),
            format!("--nvidia-config={}/config", root.display()),
        ];
        let matches = NvidiaFlags::augment_args(clap::Command::new("")).get_matches_from(flags);
        let (master, node_settings) = watch::channel(None);
        let flags = NvidiaFlags::from_arg_matches(&matches).unwrap();
        let assignments = AssignmentSender::default();
        assignments.send(Assignments {
            read_at: Instant::now(),
            devices: Ok(Vec::new()),
            claims: Some(Vec::new()),
        });
        let context = ProviderContext {
            node_name: "node".into(),
            host_root: root.into(),
            kubelet_dir: root.join("kubelet"),
            state_dir: root.join("state"),
            node_settings,
            worker_mode,
            assignments: assignments.subscribe(),
            release: watch::channel(None).1,
        };
        let outputs = start(flags, context, NvidiaMetrics::default())
            .await
            .unwrap();
        let channels = Channels {
            offer: outputs.offer.unwrap(),
            findings: outputs.findings.unwrap(),
            health: outputs.health.unwrap(),
            list: outputs.gpu_list.unwrap(),
        };
        (channels, master)
    }
}

fn cordon(gpus: &[&str]) -> NodeSettings {
    NodeSettings {
        cordoned_gpus: gpus.iter().map(|&it| it.into()).collect(),
        ..NodeSettings::default()
    }
}

async fn until_listed(outputs: &mut Channels, check: impl Fn(&GpuList) -> bool) -> GpuList {
    let holds = |it: &Option<GpuList>| it.as_ref().is_some_and(&check);
    let listed = timeout(Duration::from_secs(30), outputs.list.wait_for(holds)).await;
    listed.unwrap().unwrap().clone().unwrap()
}

fn healthy(resources: &Resources) -> Vec<String> {
    let devices = resources.values().flat_map(|it| it.devices());
    (devices.filter(|it| it.healthy).map(|it| it.id.clone())).collect()
}

#[tokio::test]
async fn a_cordon_is_no_fault_moves_no_label_and_holds_from_the_first_offer_after_a_restart() {
    let node = ServiceFixture::new();
    let (mut outputs, master) = node.start(WorkerMode::Serve).await;
    let findings = outputs.findings.wait_for(Option::is_some).await;
    let labels = findings.unwrap().clone().unwrap().labels;
    assert_eq!(labels["nvidia.com/gpu.count"], "2");

    master.send_replace(Some(cordon(&["GPU-1"])));
    let list = until_listed(&mut outputs, |list| list.gpus[1].cordoned).await;
    let others = ["GPU-0::0", "GPU-0::1", "GPU-0::2"];
    assert_eq!(healthy(&outputs.offer.borrow()), others);
    assert!(!list.gpus[0].cordoned && list.gpus[1].ailment.is_empty());
    let health = outputs.health.borrow().clone();
    assert!(matches!(health, Some(it) if it.devices.is_empty()));
    assert_eq!(outputs.findings.borrow().clone().unwrap().labels, labels);

    drop((outputs, master));
    let (mut outputs, master) = node.start(WorkerMode::Serve).await;
    let first = outputs.offer.wait_for(|it| !it.is_empty()).await;
    assert_eq!(healthy(&first.unwrap()), others);
    master.send_replace(Some(cordon(&[])));
    until_listed(&mut outputs, |list| !list.gpus[1].cordoned).await;
    assert_eq!(healthy(&outputs.offer.borrow()).len(), 6);
}

#[tokio::test]
async fn the_list_has_what_is_or_would_be_offered_and_a_fault_that_is_over() {
    for worker_mode in [WorkerMode::Serve, WorkerMode::Shadow] {
        let node = ServiceFixture::new();
        let (mut outputs, _master) = node.start(worker_mode).await;
        let list = until_listed(&mut outputs, |_| true).await;
        let resources: BTreeMap<_, _> = list.resources.into_iter().collect();
        assert_eq!(resources, [("nvidia.com/gpu".into(), 6)].into());
        assert_eq!(list.gpus[1].model, "NVIDIA A100-SXM4-40GB");

        node.xid.send_replace(Some(79));
        let faulty = until_listed(&mut outputs, |list| !list.gpus[0].ailment.is_empty()).await;
        assert_eq!(faulty.gpus[0].ailment, "Xid 79: fell off the bus");
        let (root, state_dir) = (node.root.path(), node.root.path().join("state"));
        clear(root.into(), &state_dir, None).await.unwrap();
        let recovered = until_listed(&mut outputs, |list| list.gpus[0].ailment.is_empty()).await;
        assert_eq!(recovered.gpus[0].last_fault, faulty.gpus[0].ailment);
        assert!(recovered.gpus[0].last_fault_unix_ms > 0);
        assert_eq!(recovered.gpus[1].last_fault, "");
    }
}
