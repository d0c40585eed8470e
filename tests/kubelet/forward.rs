//! `nodemark admin` through the API server's and the kubelet's real port-forward.

use serde_json::json;

use crate::{
    e2e::{Process, nodemark, run, until},
    support::Lab,
};

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn an_admin_command_port_forwards_to_a_leader_whose_address_is_unreachable() {
    let lab = Lab::acquire().await;
    // The pod uses the lab's network, so a port-forward to it reaches the master on 127.0.0.1.
    let container = json!({"name": "main", "image": "lab/busybox:1"});
    let spec = json!({
        "hostNetwork": true,
        "terminationGracePeriodSeconds": 0,
        "serviceAccountName": "nodemark-admin",
        "containers": [container],
    });
    let metadata = json!({"name": "holder", "namespace": "nodemark"});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    lab.apply(&pod.to_string()).await;
    let flags = [
        "--instance=forward",
        "--pod-name=holder",
        "--advertise-address=127.0.0.2",
    ];
    let _leader = lab.master(&flags).await;
    until("the pod runs", async || {
        lab.get("/api/v1/namespaces/nodemark/pods/holder").await["status"]["phase"] == "Running"
    })
    .await;
    let admin = async |arguments: &[&str]| {
        let mut command = nodemark(&["admin", "status", "-o", "json", "--instance=forward"]);
        run(command.args(arguments).env("KUBECONFIG", Lab::kubeconfig())).await
    };
    until("the leader answers", async || admin(&[]).await.code == 0).await;

    let standby = Process::start(
        nodemark(&["master", "--log-format=json", "--instance=forward"])
            .args(["--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0"])
            .arg("--parallelism=3")
            .env("KUBECONFIG", Lab::kubeconfig()),
    );
    let address = format!("127.0.0.1:{}", standby.port("--listen").await);
    let status = admin(&["--master", &address]).await.json();
    assert_eq!(status["parallelism"], 10, "the leader's");
    lab.kubectl(&["-n", "nodemark", "delete", "pod", "holder"])
        .await;
}
