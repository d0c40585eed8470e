//! A device plugin recovers from whatever happens to the kubelet or the worker, even with the
//! master down.

use std::{fs, time::Duration};

use serde_json::{Value, json};

use crate::{
    e2e::{Process, until_within},
    support::{Lab, Pod},
};

const HELD: &str = "volumes.brightbox.com/vol-held0";
const SPARE: &str = "volumes.brightbox.com/vol-spare";
const REGISTRATION_DEADLINE: Duration = Duration::from_secs(2);

/// A node with two volumes, one of them in use.
struct Fixture<'a> {
    lab: &'a Lab,
    pod: Pod<'a>,
    container: Value,
}

impl<'a> Fixture<'a> {
    async fn new(lab: &'a Lab) -> (Self, Process) {
        lab.add_disk("vdb", "virtio-vol-held0");
        lab.add_disk("vdc", "virtio-vol-spare");
        let worker = start(lab).await;
        let pod = lab.pod("running", json!({HELD: 1})).await;
        let container = container(&pod).await;
        (
            Self {
                lab,
                pod,
                container,
            },
            worker,
        )
    }

    /// Asserts that a new pod gets its device, and that the running pod was not disturbed.
    async fn assert_serving(&self) {
        self.lab.until_allocatable(HELD, 1).await;
        self.lab.pod("new", json!({SPARE: 1})).await.delete().await;
        assert_eq!(container(&self.pod).await, self.container);
        let links = self.pod.shell("ls /dev/disk/by-id").await;
        assert_eq!(links, "virtio-vol-held0");
    }
}

async fn container(pod: &Pod<'_>) -> Value {
    let status = &pod.status().await["containerStatuses"][0];
    json!([
        status["containerID"],
        status["state"],
        status["restartCount"]
    ])
}

async fn start(lab: &Lab) -> Process {
    let worker = Process::start(lab.worker().arg("--plugins=volumes"));
    worker.until_logged("starting").await;
    until_registered(&worker, 0).await;
    worker
}

/// Waits until the log, after its first `seen` bytes, shows that both resources have registered.
async fn until_registered(worker: &Process, seen: usize) {
    until_within(
        REGISTRATION_DEADLINE,
        "both resources are registered",
        async || {
            let log = worker.log();
            [HELD, SPARE].iter().all(|resource| {
                (log[seen..].lines()).any(|line| {
                    line.contains("registered with the kubelet") && line.contains(resource)
                })
            })
        },
    )
    .await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_plugin_registers_again_after_a_kubelet_restart() {
    let lab = Lab::acquire().await;
    let (fixture, worker) = Fixture::new(&lab).await;
    let seen = worker.log().len();
    lab.restart_kubelet().await;
    until_registered(&worker, seen).await;
    fixture.assert_serving().await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_plugin_registers_again_after_its_socket_is_deleted() {
    let lab = Lab::acquire().await;
    let (fixture, worker) = Fixture::new(&lab).await;
    for _ in 0..3 {
        let seen = worker.log().len();
        for socket in lab.sockets() {
            fs::remove_file(socket).unwrap();
        }
        until_registered(&worker, seen).await;
    }
    fixture.assert_serving().await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_restarted_worker_takes_over_and_no_socket_is_left_behind() {
    let lab = Lab::acquire().await;
    let (fixture, mut worker) = Fixture::new(&lab).await;
    let stale = lab.sockets();
    worker.kill().await;
    lab.until_allocatable(SPARE, 0).await;
    assert_eq!(lab.sockets(), stale);

    let mut worker = start(&lab).await;
    assert!(lab.sockets().is_disjoint(&stale));
    fixture.assert_serving().await;

    worker.terminate();
    assert_eq!(worker.exit_code().await, Some(0));
    assert!(lab.sockets().is_empty());
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn allocatable_does_not_stay_at_0_when_workers_overlap() {
    let lab = Lab::acquire().await;
    let (fixture, mut old) = Fixture::new(&lab).await;
    let old_sockets = lab.sockets();
    let mut new = start(&lab).await;
    let new_sockets = &lab.sockets() - &old_sockets;
    assert!(lab.sockets().is_superset(&old_sockets));

    // When the old worker's stream ends, this version of the kubelet also disconnects the new
    // worker.
    let seen = new.log().len();
    old.terminate();
    assert_eq!(old.exit_code().await, Some(0));
    until_registered(&new, seen).await;
    assert_eq!(lab.sockets(), new_sockets);
    fixture.assert_serving().await;

    // The old worker is killed at each stage of the new one's start.
    for step in ["starting", "offering", "registered with the kubelet"] {
        old = new;
        new = Process::start(lab.worker().arg("--plugins=volumes"));
        new.until_logged(step).await;
        old.kill().await;
        until_registered(&new, 0).await;
    }
    until_within(
        REGISTRATION_DEADLINE * 5,
        "the worker has settled",
        async || {
            let log = new.log();
            log.matches("registered with the kubelet").count()
                == 2 + log.matches("registering again").count()
        },
    )
    .await;
    fixture.assert_serving().await;
}
