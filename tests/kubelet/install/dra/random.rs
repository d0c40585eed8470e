//! Pods of both kinds come and go, while the node's mode flips and its worker and kubelet are killed.

use std::env;

use serde_json::json;

use super::node::{Ask, DraNode};
use crate::fake_nvml::Machine;

const GPUS: u8 = 4;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Kills the worker's process, and deletes its pod, so that the next starts without a backoff.
async fn kill_worker(node: &DraNode) {
    let (installation, workers) = (
        &node.installation,
        "--selector=app.kubernetes.io/component=worker",
    );
    let ids = "--output=jsonpath={.items[*].status.containerStatuses[*].containerID}";
    for id in installation
        .kubectl(&["get", "pods", workers, ids])
        .await
        .split_whitespace()
    {
        installation.lab.kill_container(id).await;
    }
    installation
        .kubectl(&["delete", "pods", workers, "--wait=false"])
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn no_gpu_is_in_two_pods_that_did_not_ask_to_share_it() {
    let (seed, rounds) = (
        setting("NODEMARK_DRA_SEED", 1),
        setting("NODEMARK_DRA_ROUNDS", 4),
    );
    let mut random = fastrand::Rng::with_seed(seed);
    let node = DraNode::install(Machine::a100s(GPUS), &[]).await;
    let (installation, lab) = (&node.installation, &node.installation.lab);
    node.define_claim("gpu", json!({"deviceClassName": "gpu.nvidia.com"}))
        .await;

    let holder = node.run_pod("holder", Ask::Plugin).await;
    node.create_pod("thief", Ask::HostPath(&format!("/dev/{holder}")))
        .await;
    let caught = [format!("thief {holder}")];
    installation
        .until("the checker has caught the thief", async || {
            node.recorded("clashes") == caught
        })
        .await;
    lab.kubectl(&["delete", "pod", "thief"]).await;

    let mut pods = vec!["holder".to_owned()];
    for round in 0..rounds {
        let (config, kind) = if round % 2 == 0 {
            ("dra", "claim")
        } else {
            ("default", "plugin")
        };
        node.set_config(config).await;
        // More pods of both kinds wait than there are GPUs, so whatever is offered is taken.
        for index in 0..GPUS {
            let claim = if random.u8(..3) == 0 {
                Ask::Shared("gpu")
            } else {
                Ask::Template("gpu")
            };
            for (kind, ask) in [("plugin", Ask::Plugin), ("claim", claim)] {
                pods.push(format!("{kind}-{round}-{index}"));
                node.create_pod(pods.last().unwrap(), ask).await;
            }
            match random.u8(..5) {
                0 => kill_worker(&node).await,
                1 => lab.restart_kubelet().await,
                _ => {}
            }
        }
        // Some of the pods that run end, and the rest hold their GPUs through the change.
        let starts = node.recorded("starts");
        let (mut started, waiting): (Vec<_>, Vec<_>) = pods
            .drain(..)
            .partition(|pod| starts.iter().any(|it| it.starts_with(&format!("{pod} "))));
        random.shuffle(&mut started);
        pods.extend(started.pop());
        let (new, old): (Vec<_>, Vec<_>) = waiting
            .into_iter()
            .partition(|pod| pod.contains(&format!("-{round}-")));
        pods.extend(new);
        for pod in started.iter().chain(&old) {
            lab.kubectl(&["delete", "pod", pod, "--wait=false"]).await;
        }
        let own = format!("{kind}-{round}-last");
        node.create_pod(
            &own,
            if kind == "claim" {
                Ask::Template("gpu")
            } else {
                Ask::Plugin
            },
        )
        .await;
        pods.push(own);
        let has_started = async || {
            node.recorded("starts")
                .iter()
                .any(|it| it.starts_with(&format!("{kind}-{round}-")))
        };
        installation
            .until(
                &format!("a {kind} pod of round {round} runs, with seed {seed}"),
                has_started,
            )
            .await;
        assert_eq!(node.recorded("clashes"), caught, "seed {seed}");
    }
    eprintln!("{} pods have had a GPU", node.recorded("starts").len());
}
