//! A kubeconfig that works with kubectl works with nodemark, and a dead connection is dropped.

mod credentials;
mod dead_connections;
mod files;
mod oidc;
mod proxies;

use std::{path::Path, process::Stdio, sync::Arc};

use kube::config::Kubeconfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio_rustls::TlsAcceptor;

use crate::support::{Cluster, Object, Output, feature, nodemark, run};

/// Variables of the environment.
type Variables<'a> = &'a [(&'a str, &'a str)];

/// The API server's `HOST:PORT`.
fn server_address(cluster: &Cluster) -> String {
    let admin = Kubeconfig::read_from(cluster.kubeconfig()).unwrap();
    let server = admin.clusters[0].cluster.as_ref().unwrap().server.as_ref();
    server.unwrap().replace("https://", "")
}

/// A kubeconfig for `user`, whose cluster has `fields` in place of the usual ones.
fn kubeconfig(cluster: &Cluster, fields: &Value, user: &Value) -> Value {
    let admin = Kubeconfig::read_from(cluster.kubeconfig()).unwrap();
    let mut config = serde_json::to_value(admin).unwrap();
    json_patch::merge(&mut config["clusters"][0]["cluster"], fields);
    config["users"][0]["user"] = user.clone();
    config
}

/// Writes [`kubeconfig`] to a file of its own, and returns the path.
fn kubeconfig_file(cluster: &Cluster, fields: &Value, user: &Value) -> String {
    let name = format!("{:08x}.kubeconfig", fastrand::u32(..));
    cluster.file(&name, &kubeconfig(cluster, fields, user).to_string())
}

async fn master_token(cluster: &Cluster) -> String {
    (cluster.token("nodemark-master", json!({"audiences": []}))).await
}

/// Lists Nodes with nodemark, which logs all that it and its libraries can.
async fn list_nodes(kubeconfig: &str, variables: Variables<'_>) -> Output {
    let mut command = nodemark(&["prune", "--dry-run", "--log-level=trace"]);
    run(command
        .env("KUBECONFIG", kubeconfig)
        .envs(variables.iter().copied()))
    .await
}

async fn list_nodes_with_kubectl(kubeconfig: &str, variables: Variables<'_>) -> Output {
    let mut command = Command::new("kubectl");
    command
        .args(["get", "--raw", "/api/v1/nodes"])
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .stdin(Stdio::null());
    run(command
        .env("KUBECONFIG", kubeconfig)
        .envs(variables.iter().copied()))
    .await
}

/// Asserts that kubectl and nodemark can both list Nodes, or that neither can. Returns nodemark's
/// output.
async fn assert_both(succeed: bool, kubeconfig: &str, variables: Variables<'_>) -> Output {
    let (kubectl, ours) = tokio::join!(
        list_nodes_with_kubectl(kubeconfig, variables),
        list_nodes(kubeconfig, variables)
    );
    let code = i32::from(!succeed);
    assert_eq!(kubectl.code, code, "kubectl, {variables:?}: {kubectl:?}");
    assert_eq!(ours.code, code, "nodemark, {variables:?}: {ours:?}");
    ours
}

#[track_caller]
fn assert_hides(output: &Output, secret: &str) {
    let shown = format!("{}{}", output.stdout, output.stderr);
    assert!(!shown.contains(secret), "{secret} is in {shown}");
}

/// Sets the one rule, which labels every Node with `value`.
async fn put_rule(cluster: &Cluster, value: &str) {
    let rules = format!("[{{name: all, labels: {{edit: {value}}}}}]");
    cluster.put(&Object::rules("all", &rules)).await;
}

async fn assert_rule_edit_lands(cluster: &Cluster, value: &str) {
    put_rule(cluster, value).await;
    (cluster.until_label("n0", &feature("edit"), Some(value))).await;
}

/// A TLS server's side of a handshake, with the API server's own certificate.
fn tls_acceptor(cluster: &Cluster) -> TlsAcceptor {
    let file = |name| Path::with_file_name(&cluster.kubeconfig(), name);
    let certificate = CertificateDer::from_pem_file(file("server.crt")).unwrap();
    let key = PrivateKeyDer::from_pem_file(file("server.key")).unwrap();
    #[expect(deprecated, reason = "ring is the only provider here")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    Arc::new(config.with_single_cert(vec![certificate], key).unwrap()).into()
}
