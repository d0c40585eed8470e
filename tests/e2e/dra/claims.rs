//! Preparing and unpreparing claims.

use std::fs;

use serde_json::{Value, json};

use super::{
    node::{CLAIMS, DraNode, SPEC},
    wire::dra::Claim,
};
use crate::{
    fake_nvml::{Failure, Machine},
    support::{Process, until},
};

fn sharing(sharing: &Value) -> Value {
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing})
}

#[tokio::test]
async fn a_bad_claim_fails_alone_and_says_why() {
    let node = DraNode::new(Machine::a100s(2)).await;
    let worker = node.start().await;
    let (good, other) = (node.allocate("gpu-0").await, node.allocate("gpu-1").await);
    let configured = async |config| {
        node.allocate_with(json!({"device": "gpu-1"}), &[config])
            .await
    };
    let vfio = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig"});
    let (mut claims, causes): (Vec<_>, Vec<_>) = [
        (
            Claim {
                name: "../absent".into(),
                uid: "a".into(),
                ..other.clone()
            },
            "does not exist",
        ),
        (
            Claim {
                name: "absent".into(),
                uid: "b".into(),
                ..other.clone()
            },
            "does not exist",
        ),
        (
            Claim {
                uid: "c".into(),
                ..other
            },
            "another UID",
        ),
        (
            node.allocate("gpu-1-mig-1g5gb-19-0").await,
            "no MIG device on demand",
        ),
        (
            node.allocate_with(json!({"device": "gpu-1", "pool": "far"}), &[])
                .await,
            "allocated on far",
        ),
        (
            configured(sharing(&json!({"strategy": "MPS"}))).await,
            "does not support MPS",
        ),
        (
            configured(sharing(&json!({"stratgy": "TimeSlicing"}))).await,
            "unknown field `stratgy`",
        ),
        (configured(vfio).await, "does not support VfioDeviceConfig"),
    ]
    .into_iter()
    .unzip();
    claims.push(good);
    let mut results = worker.prepare_all(&claims).await;
    assert_eq!(results.pop().unwrap(), Ok(node.nvml.uuid(0)));
    for (result, cause) in results.into_iter().zip(causes) {
        assert!(
            result.as_ref().is_err_and(|it| it.contains(cause)),
            "{result:?}"
        );
    }
    for claim in &claims {
        worker.unprepare(claim).await;
    }
}

#[tokio::test]
async fn a_device_that_the_scheduler_gives_twice_is_refused_until_its_first_claim_ends() {
    let node = DraNode::new(Machine::a100s(1)).await;
    node.cluster
        .kubectl(&[
            "label",
            "--overwrite",
            "namespace/nodemark",
            "resource.kubernetes.io/admin-access=true",
        ])
        .await;
    let mut worker = node.start().await;
    let (first, second) = (node.allocate("gpu-0").await, node.allocate("gpu-0").await);
    let monitor = node
        .allocate_with(json!({"device": "gpu-0", "adminAccess": true}), &[])
        .await;
    for claim in [&first, &monitor, &first] {
        assert_eq!(worker.prepare(claim).await, Ok(node.nvml.uuid(0)));
    }
    worker.process.kill().await;
    let worker = node.start().await;
    worker
        .assert_refuses(
            &second,
            &format!("held by the claim nodemark/{}", first.name),
        )
        .await;
    worker.unprepare(&first).await;
    worker.prepare(&second).await.unwrap();

    // The kubelet has forgotten this one, so only the API server can tell that it is over.
    node.cluster
        .send("DELETE", &format!("{CLAIMS}/{}", second.name), Value::Null)
        .await;
    until("the device is free", async || {
        worker.prepare(&first).await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn each_prepare_checks_the_device_and_writes_the_spec() {
    let node = DraNode::new(Machine::a100s(2)).await;
    let (worker, claim) = (node.start().await, node.allocate("gpu-1").await);
    worker.prepare(&claim).await.unwrap();
    // A reboot empties /var/run, and device nodes may come late.
    fs::remove_file(node.path(SPEC)).unwrap();
    fs::remove_file(node.path("dev/nvidia1")).unwrap();
    worker
        .assert_refuses(&claim, "the host has no /dev/nvidia1")
        .await;
    fs::write(node.path("dev/nvidia1"), "").unwrap();
    fs::remove_file(node.path(SPEC)).unwrap();
    let uuid = worker.prepare(&claim).await.unwrap();
    let spec: Value = serde_json::from_slice(&fs::read(node.path(SPEC)).unwrap()).unwrap();
    let edits = json!({"deviceNodes": [{"path": "/dev/nvidia1"}]});
    assert_eq!(
        spec["devices"][1],
        json!({"name": uuid, "containerEdits": edits})
    );
}

#[tokio::test]
async fn a_damaged_record_frees_nothing_and_is_rebuilt_from_the_kubelet() {
    let node = DraNode::new(Machine::a100s(2)).await;
    let (mut worker, holder) = (node.start().await, node.allocate("gpu-0").await);
    worker.prepare(&holder).await.unwrap();
    worker.process.kill().await;
    for file in [node.state_file("claims.json"), node.checkpoint()] {
        fs::write(file, "{\"vers").unwrap();
    }
    let worker = node.start().await;
    let claims = [node.allocate("gpu-0").await, node.allocate("gpu-1").await];
    for result in worker.prepare_all(&claims).await {
        assert!(result.unwrap_err().contains("not yet known which claims"));
    }

    node.list_claims(&[(&holder, "gpu-0")]);
    let results = worker.prepare_all(&claims).await;
    assert_eq!(
        results,
        [
            Err(format!(
                "gpu-0 is held by the claim nodemark/{}",
                holder.name
            )),
            Ok(node.nvml.uuid(1))
        ]
    );
    node.list_claims(&[]);
    worker.unprepare(&holder).await;
    worker.prepare(&claims[0]).await.unwrap();
}

#[tokio::test]
async fn a_name_stays_with_its_gpu_while_a_claim_holds_it() {
    let mut node = DraNode::new(Machine::a100s(2)).await;
    let (mut worker, claim) = (node.start().await, node.allocate("gpu-0").await);
    let uuid = worker.prepare(&claim).await.unwrap();
    worker.process.kill().await;
    node.nvml.reboot();
    node.nvml
        .change(|machine| (machine.gpus[0].slot, machine.gpus[1].slot) = (1, 0));

    let worker = node.start().await;
    assert_eq!(worker.prepare(&claim).await.as_ref(), Ok(&uuid));
    until("the GPU with minor 0 has another name", async || {
        node.devices().await[1]["name"]
            .as_str()
            .unwrap()
            .starts_with("gpu-0-")
    })
    .await;
    worker.unprepare(&claim).await;
    node.until_published("gpu-1 gpu-0").await;
    assert_eq!(
        node.devices().await[0]["attributes"]["uuid"]["string"],
        uuid
    );
}

#[tokio::test]
async fn a_time_slice_is_undone_by_its_own_claim_or_else_by_the_next() {
    let node = DraNode::new(Machine::a100s(2)).await;
    node.install_smi(true);
    let worker = node.start().await;
    let long =
        sharing(&json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}));
    let sliced = node
        .allocate_with(json!({"device": "gpu-0"}), &[long])
        .await;
    let (neighbour, next) = (node.allocate("gpu-1").await, node.allocate("gpu-0").await);
    let settings = || {
        let calls = fs::read_to_string(node.path("smi.log")).unwrap();
        calls
            .replace(
                &format!("compute-policy -i {} --set-timeslice ", node.nvml.uuid(0)),
                "",
            )
            .replace('\n', " ")
    };
    for claim in [&sliced, &neighbour, &next] {
        worker.prepare(claim).await.unwrap();
        worker.unprepare(claim).await;
    }
    assert_eq!(settings(), "3 0 ");

    worker.prepare(&sliced).await.unwrap();
    node.install_smi(false);
    worker.unprepare(&sliced).await;
    worker
        .assert_refuses(&next, "nvidia-smi says: no driver")
        .await;
    node.install_smi(true);
    worker.prepare(&next).await.unwrap();
    assert_eq!(settings(), "3 0 3 0 ");
}

#[tokio::test]
async fn a_claim_is_unprepared_with_no_nvml_no_api_server_and_dra_off() {
    let mut node = DraNode::new(Machine::a100s(1)).await;
    let (mut worker, claim) = (node.start().await, node.allocate("gpu-0").await);
    worker.prepare(&claim).await.unwrap();
    worker.process.kill().await;
    node.nvml
        .change(|machine| machine.failures = [("Init", Failure::HangForever)].into());

    let mut command = node.command();
    command
        .arg("--nvidia-dra=false")
        .env("KUBECONFIG", node.path("absent"));
    let worker = node.register(Process::start(&mut command)).await;
    worker
        .assert_refuses(&claim, "no credential for the API server")
        .await;
    worker.unprepare(&claim).await;
    until("the driver has unregistered", async || {
        node.socket().is_none()
    })
    .await;
}
