//! Exec plugins and client certificates.

use std::{fs, os::unix::fs::PermissionsExt as _};

use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    assert_both, assert_hides, assert_rule_edit_lands, kubeconfig_file, list_nodes,
    list_nodes_with_kubectl, master_token,
};
use crate::support::{Cluster, LEASE, Master, nodemark, run, until};

const VERSION: &str = "client.authentication.k8s.io/v1";

/// An exec plugin that prints what the test tells it to, and records its runs.
struct Plugin<'a> {
    cluster: &'a Cluster,
    kubeconfig: String,
    log: String,
}

impl<'a> Plugin<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        let script =
            "#!/bin/sh\nprintf '%s\\n' \"$KUBERNETES_EXEC_INFO\" >>\"$LOG\"\n/bin/cat \"$1\"\n";
        // A file that this process has open for writing cannot be run, and another test's child may
        // briefly share it. So a child writes the plugin.
        let (draft, path) = (
            cluster.file("draft", script),
            cluster.scratch.path().join("plugin"),
        );
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        assert!(
            std::process::Command::new("cp")
                .arg(draft)
                .arg(path)
                .status()
                .unwrap()
                .success()
        );
        let log = cluster.file("plugin.log", "");
        let exec = json!({
            "apiVersion": VERSION,
            "command": "./plugin",
            "args": [cluster.file("plugin.out", "")],
            "env": [{"name": "LOG", "value": log}],
            "interactiveMode": "IfAvailable",
            "provideClusterInfo": true,
        });
        let kubeconfig = kubeconfig_file(cluster, &json!({}), &json!({"exec": exec}));
        Self {
            cluster,
            kubeconfig,
            log,
        }
    }

    fn prints(&self, status: &Value) {
        let credential = json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status});
        self.cluster.file("plugin.out", &credential.to_string());
    }

    /// What the plugin was told in each run.
    fn runs(&self) -> Vec<Value> {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }
}

/// A certificate for the master's account and its key, both in PEM. OpenSSL before 3.2 makes it in
/// version 1 of X.509, as in Kubernetes' own instructions.
async fn master_certificate(cluster: &Cluster) -> (String, String) {
    let script = r#"openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "$0" \
        -subj /CN=system:serviceaccount:nodemark:nodemark-master |
        openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 2"#;
    let (mut shell, key) = (Command::new("sh"), cluster.file("client.key", ""));
    shell.current_dir(cluster.kubeconfig().parent().unwrap());
    let certificate = run(shell.args(["-c", script, &key])).await.ok();
    (certificate, fs::read_to_string(key).unwrap())
}

async fn until_lease_is_renewed(cluster: &Cluster) {
    let renewed_at = async || cluster.get(LEASE).await["spec"]["renewTime"].take();
    let before = renewed_at().await;
    until("the Lease is renewed", async || {
        renewed_at().await != before
    })
    .await;
}

#[tokio::test]
async fn an_exec_plugin_runs_once_for_a_command_and_once_for_a_master() {
    let cluster = Cluster::acquire().await;
    let plugin = Plugin::new(&cluster);
    plugin.prints(&json!({"token": master_token(&cluster).await}));
    list_nodes_with_kubectl(&plugin.kubeconfig, &[]).await.ok();
    let master = Master::launch(&cluster, &plugin.kubeconfig, &[]).await;
    master.until_metric("leader", 1).await;
    until_lease_is_renewed(&cluster).await;
    let [by_kubectl, by_master] = &mut plugin.runs()[..] else {
        panic!("{:?}", plugin.runs());
    };
    // kubectl passes on a null `config` where the cluster has none.
    json_patch::merge(by_kubectl, &json!({"spec": {"cluster": {"config": null}}}));
    assert_eq!(by_master, by_kubectl);

    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(55);
    plugin.prints(&json!({"token": "admin", "expirationTimestamp": soon}));
    let pause =
        async || run(nodemark(&["admin", "pause"]).env("KUBECONFIG", &plugin.kubeconfig)).await;
    pause().await.ok();
    assert_eq!(plugin.runs().len(), 3);

    plugin.prints(&json!({}));
    pause()
        .await
        .fails(1, &["exec plugin", "neither a token nor"]);
    assert_eq!(plugin.runs().len(), 4);
}

#[tokio::test]
async fn a_master_runs_its_plugin_again_when_the_credential_expires_or_is_rejected() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("n0").await;
    let (plugin, token) = (Plugin::new(&cluster), master_token(&cluster).await);
    plugin.prints(&json!({"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"}));
    let master = Master::launch(&cluster, &plugin.kubeconfig, &[]).await;
    assert_rule_edit_lands(&cluster, "before").await;

    let (certificate, key) = master_certificate(&cluster).await;
    plugin.prints(&json!({"token": "revoked"}));
    master.process.until_logged("Unauthorized").await;
    plugin.prints(&json!({"clientCertificateData": certificate, "clientKeyData": key}));
    assert_rule_edit_lands(&cluster, "after").await;
    let runs = plugin.runs().len();
    until_lease_is_renewed(&cluster).await;
    assert_eq!(plugin.runs().len(), runs);
}

#[tokio::test]
async fn a_client_certificate_comes_before_a_plugin() {
    let cluster = Cluster::acquire().await;
    let (certificate, key) = master_certificate(&cluster).await;
    let user = json!({
        "client-certificate": cluster.file("client.crt", &certificate),
        "client-key-data": data_encoding::BASE64_MIME.encode(key.as_bytes()),
        "exec": {"apiVersion": VERSION, "command": "/bin/false", "interactiveMode": "Never"},
    });
    assert_both(true, &kubeconfig_file(&cluster, &json!({}), &user), &[]).await;
}

#[tokio::test]
async fn a_plugin_that_fails_is_named_without_its_output_or_arguments() {
    const SECRET: &str = "hunter2";
    let cluster = Cluster::acquire().await;
    let shell = |script: String| json!({"command": "/bin/sh", "args": ["-c", script]});
    for (exec, cause) in [
        (
            shell(format!("echo {SECRET}; exit 3")),
            "/bin/sh: it failed with exit status: 3",
        ),
        (
            shell(format!("echo 'status: {SECRET}'")),
            "not an ExecCredential",
        ),
        (
            shell(format!("exec /usr/bin/yes {SECRET} 2>/dev/null")),
            "over 1 MiB",
        ),
        (
            json!({"command": "/absent", "installHint": "Install\nit.", "args": [SECRET]}),
            "; Install it.",
        ),
        (
            json!({"command": "/bin/true", "interactiveMode": "Always"}),
            "not a terminal",
        ),
    ] {
        let output = list_nodes(
            &kubeconfig_file(&cluster, &json!({}), &json!({"exec": exec})),
            &[],
        )
        .await;
        output.fails(1, &["exec plugin", cause]);
        assert_hides(&output, SECRET);
    }
}
