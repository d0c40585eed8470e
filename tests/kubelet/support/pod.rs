//! Real pods, placed by the real scheduler.

use serde_json::{Value, json};

use super::Lab;
use crate::e2e::until;

pub struct Pod<'a> {
    lab: &'a Lab,
    name: String,
}

impl Lab {
    /// Starts a pod whose one container has these limits and equal requests. Returns when it is
    /// running.
    pub async fn pod(&self, name: &str, limits: Value) -> Pod<'_> {
        let container = json!({
            "name": "main",
            "image": "lab/busybox:1",
            "command": ["sh", "-c", "trap exit TERM; sleep 99999 & wait"],
            "resources": {"limits": limits},
        });
        let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1, "containers": [container]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.apply(&pod.to_string()).await;
        let pod = Pod {
            lab: self,
            name: name.into(),
        };
        until(&format!("pod {name} runs"), async || {
            let status = pod.status().await;
            assert_ne!(status["phase"], "Failed", "{status}");
            status["phase"] == "Running"
        })
        .await;
        pod
    }
}

impl Pod<'_> {
    pub async fn status(&self) -> Value {
        let path = format!("/api/v1/namespaces/default/pods/{}", self.name);
        self.lab.get(&path).await["status"].take()
    }

    /// Runs `script` in the container, asserts that it succeeds, and returns its output.
    pub async fn shell(&self, script: &str) -> String {
        let exec = ["exec", &self.name, "--", "sh", "-ec", script];
        self.lab.kubectl(&exec).await.trim_end().into()
    }

    /// Deletes the pod, and returns when the kubelet has stopped it.
    pub async fn delete(self) {
        self.lab.kubectl(&["delete", "pod", &self.name]).await;
    }
}
