//! GPUs through DRA, from the chart, under the real scheduler, kubelet and containerd.

mod node;
mod random;

use serde_json::{Value, json};
use tokio::time::Instant;

use self::node::{Ask, DraNode};
use super::GPU;
use crate::{
    fake_nvml::{Gpu, Machine, Profile},
    support::NODE,
};

const TAINT: &str = "example.com/starting";

/// The owner and the holders of the GPU with this index, as in `dra default/a`.
async fn until_listed(node: &DraNode, index: usize, expected: &str) {
    let is_listed = async || {
        let list = node
            .installation
            .admin(&["gpu", "list", "-o", "json"])
            .await;
        let gpu = serde_json::from_str::<Value>(&list).unwrap()["gpus"][index].take();
        let words = [&gpu["owner"]]
            .into_iter()
            .chain(gpu["holders"].as_array().into_iter().flatten());
        words.filter_map(Value::as_str).eq(expected.split(' '))
    };
    node.installation
        .until(&format!("GPU {index} has {expected}"), is_listed)
        .await;
}

/// Moves a node on which a plugin's pod runs to DRA. Returns the index of that pod's GPU.
async fn move_to_dra(node: &DraNode) -> usize {
    let (installation, lab) = (&node.installation, &node.installation.lab);
    let held = node.run_pod("old", Ask::Plugin).await;
    let index = held.trim_start_matches("nvidia").parse().unwrap();
    node.set_config("dra").await;
    node.until_published(5).await;
    lab.until_allocatable(GPU, 0).await;
    assert!(!node.published().await.contains(&format!("gpu-{index}")));
    until_listed(node, index, "plugin default/old").await;
    lab.kubectl(&["delete", "pod", "old"]).await;
    node.until_published(6).await;
    let topology = async || {
        lab.kubectl(&["get", "noderesourcetopology/lab", "-o", "json"])
            .await
    };
    installation
        .until("the zones have no GPU", async || {
            !topology().await.contains("nvidia.com/")
        })
        .await;
    assert_eq!(
        node.slices().await[0]["metadata"]["ownerReferences"][0]["uid"],
        lab.node().await["metadata"]["uid"]
    );
    index
}

async fn run_claims(node: &DraNode) {
    let class = |name| json!({"deviceClassName": name});
    let selected = |name, count, expression: &str| {
        let expression = expression.replace("ATTRIBUTES", "device.attributes['gpu.nvidia.com']");
        json!({"deviceClassName": name, "count": count, "selectors": [{"cel": {"expression": expression}}]})
    };
    let pascal = "ATTRIBUTES.architecture == 'Pascal' && ATTRIBUTES.cudaComputeCapability.isLessThan(semver('7.0.0'))";
    let large = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) == 0";
    node.define_claim("two", selected("gpu.nvidia.com", 2, pascal))
        .await;
    node.define_claim(
        "mig",
        selected("mig.nvidia.com", 1, "ATTRIBUTES.profile == '1g.5gb'"),
    )
    .await;
    node.define_claim("large", selected("gpu.nvidia.com", 1, large))
        .await;
    node.define_claim("any", class("gpu.nvidia.com")).await;

    assert_eq!(
        node.run_pod("two", Ask::Template("two")).await,
        "nvidia2 nvidia3"
    );
    let caps = "nvidia-caps/nvidia-cap561 nvidia-caps/nvidia-cap562";
    assert_eq!(
        node.run_pod("mig", Ask::Template("mig")).await,
        format!("{caps} nvidia4")
    );
    for name in ["a", "b"] {
        assert_eq!(node.run_pod(name, Ask::Shared("large")).await, "nvidia0");
    }
    until_listed(node, 0, "dra default/a default/b").await;
}

async fn check_cordon_and_taint(node: &DraNode) {
    let installation = &node.installation;
    for gpu in ["0", "1", "2", "3", "4"] {
        installation.admin(&["gpu", "cordon", NODE, gpu]).await;
    }
    node.until_published(0).await;
    installation
        .kubectl(&["taint", "node", NODE, &format!("{TAINT}:NoSchedule")])
        .await;
    let waits = async || {
        installation
            .admin(&["node", NODE])
            .await
            .contains("no ResourceSlice has one yet")
    };
    installation
        .until("the startup taint waits for the slice", waits)
        .await;
    for gpu in ["0", "1", "2", "3", "4"] {
        installation.admin(&["gpu", "uncordon", NODE, gpu]).await;
    }
    node.until_published(6).await;
    let is_untainted = async || {
        !installation.lab.node().await["spec"]
            .to_string()
            .contains(TAINT)
    };
    installation
        .until("the startup taint has gone", is_untainted)
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_node_moves_to_dra_serves_claims_without_the_master_and_moves_back() {
    let with_mig = Gpu::a100(4).with_mig(&[Profile::G3_20GB, Profile::G1_5GB]);
    let machine = Machine::new([
        Gpu::a100(0),
        Gpu::a100(1),
        Gpu::titan(2),
        Gpu::titan(3),
        with_mig,
    ]);
    let mut node = DraNode::install(
        machine,
        &[&format!("--set=topology.enabled=true,startupTaint={TAINT}")],
    )
    .await;
    move_to_dra(&node).await;
    run_claims(&node).await;
    check_cordon_and_taint(&node).await;

    node.nvml
        .change(|machine| machine.health(0).remap_failed = true);
    let (installation, lab) = (&node.installation, &node.installation.lab);
    let is_told = async || {
        lab.kubectl(&["describe", "pod", "b"])
            .await
            .contains("DeviceUnhealthy")
    };
    installation
        .until("the claim's second pod has an Event", is_told)
        .await;

    let masters = async |count: u32| {
        installation
            .kubectl(&[
                "scale",
                "deployment/nodemark-master",
                &format!("--replicas={count}"),
            ])
            .await;
        let is_scaled = async || installation.pods("master").await.len() == count as usize;
        installation
            .until("the masters are scaled", is_scaled)
            .await;
    };
    masters(0).await;
    let uid = async || {
        node.slices()
            .await
            .first()
            .map(|it| it["metadata"]["uid"].clone())
    };
    let before = uid().await;
    lab.restart_kubelet().await;
    installation
        .until("the kubelet has deleted the slice", async || {
            uid().await != before
        })
        .await;
    let deleted = Instant::now();
    node.until_published(5).await;
    eprintln!("the slice was back in {:?}", deleted.elapsed());
    assert_eq!(node.run_pod("late", Ask::Template("any")).await, "nvidia1");

    masters(1).await;
    installation.until_rolled_out().await;
    lab.kubectl(&["delete", "pod", "two"]).await;
    node.set_config("default").await;
    node.until_published(0).await;
    lab.until_allocatable(GPU, 2).await;
    until_listed(&node, 1, "dra default/late").await;
    lab.kubectl(&["delete", "pod", "late"]).await;
    lab.until_allocatable(GPU, 3).await;
    assert_eq!(node.recorded("clashes"), [""; 0]);
    installation.assert_nothing_forbidden();
}
