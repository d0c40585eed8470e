//! The faults that act on one node: on its worker, its files or its Node object.

use std::{fs, time::Duration};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{inject::millis, oracle, retry, schedule::Fault, world::World};
use crate::support::{Host, feature};

impl World {
    /// Returns when the fault is over, and whether it took effect.
    pub async fn inject_on_node(&self, fault: Fault, number: usize, rng: &mut Rng) -> bool {
        let (node, name) = (&self.nodes[number], oracle::name(number));
        let _guard = node.busy.lock().await;
        let host = node.host();
        self.note(&format!("{fault:?} is on {name}"));
        // The machine changes first, so that a report or a write is in flight during the fault.
        self.change(number);
        sleep(millis(rng, 0..100)).await;
        match fault {
            Fault::WorkerKilled => {
                host.worker.end(Signal::KILL).await;
                self.change(number);
                sleep(millis(rng, 0..5000)).await;
                host.worker.start_again();
            }
            Fault::SourceLost => {
                let folder = host.files.root.join(Host::FEATURES_DIR);
                let away = host.files.root.join("away");
                fs::rename(&folder, &away).unwrap();
                sleep(millis(rng, 0..3000)).await;
                // The new worker can report only what the old one saved.
                host.worker.end(Signal::KILL).await;
                host.worker.start_again();
                let reported = async || host.has_reported().then_some(());
                retry("it has reported without its source", reported).await;
                sleep(millis(rng, 1000..3000)).await;
                fs::rename(away, folder).unwrap();
            }
            Fault::TokenExpires => {
                self.leader().await;
                let ends = || host.worker.logged("the token has expired");
                let (before, file) = (ends(), format!("{name}.token"));
                let short = self.cluster.with_lifetime(&node.token, rng.i64(3..5));
                self.cluster.file(&file, &short);
                let ended = retry("it ends", async || (ends() > before).then_some(()));
                // If another fault has hit its review, the master keeps the old token.
                let ended = timeout(Duration::from_secs(8), ended).await.is_ok();
                self.change(number);
                self.cluster.file(&file, &node.token);
                return ended;
            }
            Fault::NodeRecreated => {
                self.api.delete_node(&name).await;
                sleep(millis(rng, 0..2000) * u32::from(rng.bool())).await;
                self.api.create_node(&host.node_object).await;
            }
            _ => {
                let (part, patch) = rival(fault, rng);
                self.api.update_node(&format!("{name}{part}"), patch).await;
            }
        }
        true
    }
}

/// Another controller's write: its subresource, and its patch for a given Node. Its keys
/// resemble nodemark's as closely as they can.
fn rival(fault: Fault, rng: &mut Rng) -> (&'static str, impl Fn(&Value) -> Value) {
    let (variant, value) = (rng.u8(..4), rng.u8(1..).to_string());
    let is_status = fault != Fault::RivalTaints && variant == 0;
    let patch = move |node: &Value| {
        let amounts = |key: &str, amount: &str| json!({"status": {"capacity": {key: amount}, "allocatable": {key: amount}}});
        let taints_but = |effect: &str| {
            let mut taints = node["spec"]["taints"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            taints
                .retain(|taint| taint["key"] != "example.com/faulty" || taint["effect"] != effect);
            taints
        };
        match (fault, variant) {
            (Fault::RivalTaints, _) => {
                let effect = ["NoExecute", "PreferNoSchedule"][usize::from(variant % 2)];
                let mut taints = taints_but(effect);
                taints.push(json!({
                    "key": "example.com/faulty", "value": value, "effect": effect,
                    "timeAdded": "2026-01-02T03:04:05Z",
                }));
                json!({"spec": {"taints": taints}})
            }
            (Fault::RivalLabels, 0) => amounts("example.com/tapes", &value),
            (Fault::RivalLabels, _) => {
                let keys = json!({feature("rival"): value, "example.com/has-rival": value});
                json!({"metadata": {"labels": keys, "annotations": keys}})
            }
            // As a kubelet does when it registers again.
            (_, 0) if node["status"]["capacity"]["example.com/disks"].is_string() => {
                amounts("example.com/disks", "0")
            }
            (_, 1) => json!({"metadata": {"labels": {"example.com/gpu": value}}}),
            _ => json!({
                "metadata": {"labels": {feature("serial"): null}},
                "spec": {"taints": taints_but("NoSchedule")},
            }),
        }
    };
    (if is_status { "/status" } else { "" }, patch)
}
