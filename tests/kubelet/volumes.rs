//! Cloud volumes as resources, with the master down.

use std::fs;

use serde_json::json;

use crate::{
    e2e::{Process, http_get, run, until},
    support::Lab,
};

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_pod_that_asks_for_a_volume_gets_its_device_and_no_other() {
    const FIRST: &str = "volumes.brightbox.com/vol-aaaaa";
    const SECOND: &str = "volumes.brightbox.com/vol-bbbbb";
    let lab = Lab::acquire().await;
    let flags = ["--plugins=volumes", "--http-listen=127.0.0.1:0"];
    let worker = Process::start(lab.worker().args(flags));
    let port = worker.port("--http-listen").await;
    let metrics = async || http_get(port, "/metrics").await.1;

    // Not even /dev/disk is there yet.
    let first = lab.add_disk("vdb", "virtio-vol-aaaaa");
    lab.add_disk("vdb1", "virtio-vol-aaaaa-part1");
    lab.add_disk("vdc", "scsi-vol-bbbbb");
    lab.until_allocatable(FIRST, 1).await;
    lab.until_allocatable(SECOND, 1).await;
    assert_eq!(lab.sockets().len(), 2);

    for (resource, link) in [(FIRST, "virtio-vol-aaaaa"), (SECOND, "scsi-vol-bbbbb")] {
        let pod = lab.pod(link, json!({resource: 1})).await;
        assert_eq!(pod.shell("ls /dev/disk/by-id").await, link);
        let device = "cd /dev/disk/by-id; stat -c %t:%T *; echo >$(ls); head -c 3 * | wc -c";
        assert_eq!(pod.shell(device).await, "1:5\n3");
    }
    let page = metrics().await;
    for series in [
        format!(r#"plugin_devices{{resource="{FIRST}",health="healthy"}} 1"#),
        format!(r#"plugin_registered{{resource="{FIRST}"}} 1"#),
        format!(r#"plugin_allocations_total{{resource="{FIRST}",result="granted"}} 1"#),
    ] {
        assert!(page.contains(&series), "{series} is not in {page}");
    }

    // Left to itself, the kubelet would keep the capacity for five minutes.
    fs::remove_file(first).unwrap();
    lab.until_capacity(FIRST, 0).await;
    until("its socket and its series have gone", async || {
        lab.sockets().len() == 1 && !metrics().await.contains(FIRST)
    })
    .await;
    assert_eq!(lab.count("allocatable", SECOND).await, 1);

    // udev removes the folder with the last link.
    fs::remove_dir_all(lab.root.join("dev/disk")).unwrap();
    lab.until_capacity(SECOND, 0).await;
    lab.add_disk("vdd", "virtio-vol-aaaaa");
    lab.until_allocatable(FIRST, 1).await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn the_folder_pattern_and_domain_are_configurable() {
    let lab = Lab::acquire().await;
    // This is the longest resource name that the kubelet accepts.
    let (domain, id) = (vec!["d".repeat(48); 5].join("."), "x".repeat(63));
    lab.add_device(&format!("dev/cloud/disk-{id}"));
    lab.add_device(&format!("dev/cloud/disk-{id}x"));
    let worker = Process::start(
        (lab.worker().arg("--volumes-dir"))
            .arg(lab.root.join("dev/cloud"))
            .args(["--plugins=volumes", "--volumes-pattern=x+"])
            .env("NODEMARK_VOLUMES_DOMAIN", &domain),
    );
    let pod = lab.pod("p", json!({format!("{domain}/{id}"): 1})).await;
    assert_eq!(pod.shell("ls /dev/cloud").await, format!("disk-{id}"));
    worker.until_logged("cannot offer a resource").await;

    for bad in ["--volumes-pattern=(", "--volumes-domain=a.kubernetes.io"] {
        let (flag, _) = bad.split_once('=').unwrap();
        run(lab.worker().arg(bad)).await.fails(2, &[flag]);
    }
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn an_unreadable_folder_withdraws_no_volume() {
    const VOLUME: &str = "volumes.brightbox.com/vol-ccccc";
    let lab = Lab::acquire().await;
    lab.add_device("dev/real/vol-ccccc");
    let point = |target| {
        std::os::unix::fs::symlink(target, lab.host_path("dev/disk/draft")).unwrap();
        fs::rename(
            lab.host_path("dev/disk/draft"),
            lab.host_path("dev/disk/by-id"),
        )
        .unwrap();
    };
    point("../real");
    let worker = Process::start(lab.worker().arg("--plugins=volumes"));
    lab.until_allocatable(VOLUME, 1).await;
    point("by-id");
    worker.until_logged("cannot list volumes").await;
    lab.add_device("dev/real/vol-ddddd");
    point("../real");
    worker.until_logged("vol-ddddd").await;
    assert!(!worker.log().contains("withdrawn"));
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn oneshot_runs_no_plugins() {
    let lab = Lab::acquire().await;
    lab.add_disk("vdb", "virtio-vol-eeeee");
    let master = lab.master(&[]).await;
    let flags = ["--plugins=volumes", "--oneshot"];
    let output = run(lab.worker_of(&master).args(flags)).await;
    assert!(!output.stderr.contains("vol-eeeee"), "{output:?}");
    output.ok();
}
