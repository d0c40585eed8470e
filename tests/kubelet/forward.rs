//! `nodemark admin` through the API server's and the kubelet's real port-forward.

use serde_json::json;
use tokio::process::Command;

use crate::{
    e2e::{ForwardProxy, Process, nodemark, run, until},
    support::{Lab, Master},
};

/// Starts a leader that only a port-forward to pod `holder` reaches, and returns once it answers.
async fn leader_in_a_pod(lab: &Lab) -> Master {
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
    let leader = lab.master(&flags).await;
    until("the pod runs", async || {
        lab.get("/api/v1/namespaces/nodemark/pods/holder").await["status"]["phase"] == "Running"
    })
    .await;
    let answers = async || run(&mut admin(&["status"])).await.code == 0;
    until("the leader answers", answers).await;
    leader
}

fn admin(arguments: &[&str]) -> Command {
    let mut command = nodemark(&["admin", "--instance=forward"]);
    command.args(arguments).args(["-o", "json"]);
    command.env("KUBECONFIG", Lab::kubeconfig());
    command
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn an_admin_command_port_forwards_to_a_leader_whose_address_is_unreachable() {
    let lab = Lab::acquire().await;
    let _leader = leader_in_a_pod(&lab).await;
    let standby = Process::start(
        nodemark(&["master", "--log-format=json", "--instance=forward"])
            .args(["--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0"])
            .arg("--parallelism=3")
            .env("KUBECONFIG", Lab::kubeconfig()),
    );
    let address = format!("127.0.0.1:{}", standby.port("--listen").await);
    let status = run(&mut admin(&["status", "--master", &address]))
        .await
        .json();
    assert_eq!(status["parallelism"], 10, "the leader's");
    lab.kubectl(&["-n", "nodemark", "delete", "pod", "holder"])
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_lab, no_proxies), ignore = "needs a kubelet and proxies")]
async fn a_pause_is_port_forwarded_through_each_kind_of_proxy_with_a_plugins_token() {
    let lab = Lab::acquire().await;
    let _leader = leader_in_a_pod(&lab).await;
    let version = "client.authentication.k8s.io/v1beta1";
    let printed = json!({"apiVersion": version, "status": {"token": "admin"}}).to_string();
    let plugin = json!({"apiVersion": version, "command": "/bin/echo", "args": [printed]});
    let direct = std::fs::read_to_string(Lab::kubeconfig()).unwrap();
    for proxy in [ForwardProxy::http().await, ForwardProxy::socks().await] {
        let proxied = direct
            .replace(
                "server:",
                &format!("proxy-url: '{}'\n    server:", proxy.url),
            )
            .replace("token: admin", &format!("exec: {plugin}"));
        let kubeconfig = lab.file("proxied.kubeconfig", &proxied);
        for (verb, is_paused) in [("pause", true), ("resume", false)] {
            let status = run(admin(&[verb]).env("KUBECONFIG", &kubeconfig)).await;
            assert_eq!(status.json()["paused"], is_paused);
        }
        assert!(!proxy.tunnels().is_empty());
    }
    lab.kubectl(&["-n", "nodemark", "delete", "pod", "holder"])
        .await;
}
