//! Pods ask for FPGAs by name, through the chart's webhook.

use std::{fs, sync::Arc};

use data_encoding::BASE64;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;

use crate::{
    manifests::chart::fpga_webhook,
    support::{Cluster, Master, cases, until, until_equal, yaml},
};

const LISTEN: &str = "--fpga-webhook-listen=127.0.0.1:0";
const WEBHOOK: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/nodemark-fpga";
const INTERFACE: &str = "69528db6eb31577a8c3668f9faa081f6";
const NLB0: &str = "d8424dc4a4a3c413f89e433683f9040b";
const NLB3: &str = "f7df405cbd7acf7222f144b0b93acd18";
const REAL_NLB0: &str = "fpga.intel.com/af-695.d84.aVKNtusxV3qMNmj5-qCB9thCTcSko8QT-J5DNoP5BAs";
const REAL_NLB3: &str = "fpga.intel.com/af-695.f7d.aVKNtusxV3qMNmj5-qCB9vffQFy9es9yIvFEsLk6zRg";
const REAL_REGION: &str = "fpga.intel.com/region-69528db6eb31577a8c3668f9faa081f6";

async fn port(master: &Master) -> u16 {
    master.process.port("--fpga-webhook-listen").await
}

/// Points the chart's webhook at `master`, and leaves its CA for the leader to fill in.
async fn register(cluster: &Cluster, master: &Master) {
    let webhook = fpga_webhook(port(master).await).await;
    cluster.apply(&webhook.to_string()).await;
}

async fn add_namespace(cluster: &Cluster, name: &str) {
    let named = |name| json!({"metadata": {"name": name}});
    cluster
        .send("POST", "/api/v1/namespaces", named(name))
        .await;
    let accounts = format!("/api/v1/namespaces/{name}/serviceaccounts");
    cluster.send("POST", &accounts, named("default")).await;
}

fn functions(namespace: &str) -> String {
    format!("/apis/fpga.intel.com/v2/namespaces/{namespace}/acceleratorfunctions")
}

fn function(name: &str, mode: &str, afu: &str) -> Value {
    json!({
        "apiVersion": "fpga.intel.com/v2",
        "kind": "AcceleratorFunction",
        "metadata": {"name": name},
        "spec": {"mode": mode, "interfaceId": INTERFACE, "afuId": afu},
    })
}

fn container(resources: &Value) -> Value {
    json!({"name": "main", "image": "none", "resources": resources})
}

fn pod(limits: &Value) -> Value {
    let containers = [container(&json!({"limits": limits}))];
    json!({"metadata": {"name": "p"}, "spec": {"containers": containers}})
}

/// Creates the pod in a dry run. Returns its spec after admission, or the reason for the denial.
async fn admit(cluster: &Cluster, namespace: &str, pod: &Value) -> Result<Value, String> {
    let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
    match cluster.request("POST", &path, pod).await {
        (201, mut pod) => Ok(pod["spec"].take()),
        (_, status) => Err(status["message"].as_str().unwrap().into()),
    }
}

/// Waits until the pod is admitted with a limit of one of the resource `real`, and returns its
/// spec.
async fn until_granted(cluster: &Cluster, namespace: &str, pod: &Value, real: &str) -> Value {
    let count = |spec: Value| spec["containers"][0]["resources"]["limits"][real].clone();
    until_equal(real, &Ok(json!("1")), async || {
        admit(cluster, namespace, pod).await.map(count)
    })
    .await;
    admit(cluster, namespace, pod).await.unwrap()
}

async fn until_denied(cluster: &Cluster, namespace: &str, pod: &Value, expected_text: &str) {
    until_equal("the denial", &Err(expected_text.to_owned()), async || {
        let admitted = admit(cluster, namespace, pod).await;
        admitted.map_err(|message| {
            if message.contains(expected_text) {
                expected_text.into()
            } else {
                message
            }
        })
    })
    .await;
}

/// Posts a raw body to the webhook, bypassing the API server. Returns the whole HTTP response.
async fn post(master: &Master, body: &[u8]) -> String {
    let mut roots = rustls::RootCertStore::empty();
    let ca = CertificateDer::pem_file_iter(&master.ca_file).unwrap();
    roots.add_parsable_certificates(ca.flatten());
    #[expect(deprecated, reason = "ring is the only provider here")]
    let config = rustls::ClientConfig::builder()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect(("127.0.0.1", port(master).await)).await;
    let name = "nodemark-master.nodemark.svc".try_into().unwrap();
    let connecting = TlsConnector::from(Arc::new(config)).connect(name, stream.unwrap());
    let mut stream = connecting.await.unwrap();
    let head = format!(
        "POST /pods HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    stream
        .write_all(&[head.as_bytes(), body].concat())
        .await
        .unwrap();
    stream.flush().await.unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
#[cfg_attr(any(no_cases, no_chart), ignore = "needs NODEMARK_CASES and helm")]
async fn intels_demo_pods_are_mutated_only_while_their_namespace_has_the_mappings() {
    let cases = cases();
    let read = |name: &str| yaml(&fs::read_to_string(cases.join("fpga").join(name)).unwrap());
    let ready = read("test-fpga-preprogrammed.yaml");
    let orchestrated = read("test-fpga-orchestrated.yaml");
    let cluster = Cluster::acquire().await;
    add_namespace(&cluster, "demo").await;
    add_namespace(&cluster, "elsewhere").await;
    let mappings = cases.join("fpga/mappings-collection.yaml");
    let apply = ["apply", "-n", "demo", "-f", mappings.to_str().unwrap()];
    cluster.kubectl(&apply).await;
    let master = Master::start(&cluster, &[LISTEN]).await;
    register(&cluster, &master).await;

    let resources = |real: &str| {
        let all = json!({real: "1", "cpu": "1", "hugepages-2Mi": "20Mi"});
        json!({"limits": all, "requests": all})
    };
    let got = until_granted(&cluster, "demo", &ready, REAL_NLB3).await;
    assert_eq!(got["containers"][0]["resources"], resources(REAL_NLB3));
    assert_eq!(got["containers"][0]["env"], Value::Null);
    let got = until_granted(&cluster, "demo", &orchestrated, REAL_REGION).await;
    assert_eq!(got["containers"][0]["resources"], resources(REAL_REGION));
    assert_eq!(
        got["containers"][0]["env"],
        json!([{"name": "FPGA_REGION_1", "value": INTERFACE}, {"name": "FPGA_AFU_1", "value": NLB3}])
    );
    let copy = json!({"metadata": {"name": "copy"}, "spec": got});
    assert_eq!(admit(&cluster, "demo", &copy).await, Ok(got));
    let devel = pod(&json!({"fpga.intel.com/arria10.dcp1.2": 1}));
    until_granted(&cluster, "demo", &devel, REAL_REGION).await;

    let name = "arria10.dcp1.2-nlb3-preprogrammed";
    let unknown =
        format!(r#"container "test-container": no such resource: "fpga.intel.com/{name}""#);
    until_denied(&cluster, "elsewhere", &ready, &unknown).await;
    let mapping = format!("{}/{name}", functions("demo"));
    cluster.send("DELETE", &mapping, Value::Null).await;
    until_denied(&cluster, "demo", &ready, &unknown).await;
    cluster.send("DELETE", WEBHOOK, Value::Null).await;
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_standbys_webhook_follows_edits_denies_bad_pods_and_blocks_no_other_pod() {
    let cluster = Cluster::acquire().await;
    add_namespace(&cluster, "team").await;
    let leader = Master::start(&cluster, &[LISTEN]).await;
    leader.until_metric("leader", 1).await;
    let mut standby = Master::start(&cluster, &[LISTEN]).await;
    register(&cluster, &standby).await;
    for (name, mode) in [("ready", "af"), ("loaded", "region")] {
        let function = function(name, mode, NLB0);
        cluster.send("POST", &functions("team"), function).await;
    }
    let typo = function("typo", "afx", NLB0);
    assert_eq!(
        cluster.request("POST", &functions("team"), &typo).await.0,
        422
    );

    let (ready, loaded) = ("fpga.intel.com/ready", "fpga.intel.com/loaded");
    until_granted(&cluster, "team", &pod(&json!({loaded: 1})), REAL_REGION).await;
    let by_old_name = pod(&json!({REAL_NLB0: 1}));
    until_granted(&cluster, "team", &by_old_name, REAL_NLB0).await;
    let edit = json!({"spec": {"afuId": NLB3}});
    (cluster.send("PATCH", &format!("{}/ready", functions("team")), edit)).await;
    until_granted(&cluster, "team", &pod(&json!({ready: 1})), REAL_NLB3).await;
    until_denied(&cluster, "team", &by_old_name, "no such resource").await;

    let plain = pod(&json!({"cpu": 1}));
    let with_init = |resources| {
        let mut pod = plain.clone();
        pod["spec"]["initContainers"] = json!([container(&resources)]);
        pod["spec"]["initContainers"][0]["name"] = "init".into();
        pod
    };
    for (resources, expected_text) in [
        (
            json!({"limits": {ready: 2}, "requests": {ready: 1}}),
            "the request for",
        ),
        (json!({"requests": {ready: 1}}), "the request for"),
        (json!({"limits": {ready: "500m"}}), "the quantity of"),
        (
            json!({"limits": {ready: 1, loaded: 1}}),
            r#""fpga.intel.com/loaded" is in mode region and"#,
        ),
    ] {
        let expected_text = format!(r#"container "init": {expected_text} "{ready}""#);
        until_denied(&cluster, "team", &with_init(resources), &expected_text).await;
    }

    for (body, status) in [(b"{".to_vec(), "400"), (vec![b' '; 5 << 20], "413")] {
        let reply = post(&standby, &body).await;
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
    }
    let wanted = pod(&json!({ready: 1}));
    let burst = (0..500).map(|_| admit(&cluster, "team", &wanted));
    futures::future::try_join_all(burst).await.unwrap();
    let mut large = with_init(json!({"limits": {ready: 1}}));
    large["spec"]["containers"][0]["args"] = json!(["x".repeat(1 << 20)]);
    let got = admit(&cluster, "team", &large).await.unwrap();
    let limits = &got["initContainers"][0]["resources"]["limits"];
    assert_eq!(*limits, json!({REAL_NLB3: "1"}));

    standby.process.kill().await;
    until_denied(&cluster, "team", &large, "failed calling webhook").await;
    admit(&cluster, "team", &plain).await.unwrap();
    admit(&cluster, "team", &with_init(json!({})))
        .await
        .unwrap();
    let empty = json!({"metadata": {"name": "p"}, "spec": {}});
    until_denied(&cluster, "team", &empty, "spec.containers: Required").await;
    cluster.send("DELETE", WEBHOOK, Value::Null).await;
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_api_server_trusts_the_webhook_throughout_a_ca_rotation_while_paused() {
    let cluster = Cluster::acquire().await;
    add_namespace(&cluster, "rotating").await;
    let function = function("f", "af", NLB0);
    cluster.send("POST", &functions("rotating"), function).await;
    let master = Master::start(&cluster, &[LISTEN, "--ca-overlap=3s"]).await;
    register(&cluster, &master).await;
    let pod = pod(&json!({"fpga.intel.com/f": 1}));
    until_granted(&cluster, "rotating", &pod, REAL_NLB0).await;

    master.admin(&["pause"]).await.ok();
    let bundle = async || {
        let client = cluster.get(WEBHOOK).await["webhooks"][0]["clientConfig"].take();
        String::from_utf8(
            BASE64
                .decode(client["caBundle"].as_str().unwrap().as_bytes())
                .unwrap(),
        )
        .unwrap()
    };
    let old = bundle().await;
    let secret = "/api/v1/namespaces/nodemark/secrets/nodemark-ca";
    cluster.send("DELETE", secret, Value::Null).await;
    until("the old CA is gone", async || {
        let now = bundle().await;
        admit(&cluster, "rotating", &pod).await.unwrap();
        !now.contains(&old)
    })
    .await;
    cluster.send("DELETE", WEBHOOK, Value::Null).await;
}

#[tokio::test]
async fn no_review_is_answered_before_the_mappings_have_loaded() {
    let cluster = Cluster::acquire().await;
    let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodemark-master";
    let mut role = cluster.get(path).await;
    let all = role["rules"].clone();
    let rules = role["rules"].as_array_mut().unwrap();
    rules.retain(|rule| rule["apiGroups"][0] != "fpga.intel.com");
    let allow = async |rules: &Value| {
        cluster.send("PATCH", path, json!({"rules": rules})).await;
    };
    allow(&role["rules"]).await;
    let kubeconfig = cluster.kubeconfig_of("nodemark-master").await;
    let master = Master::launch(&cluster, &kubeconfig, &[LISTEN]).await;
    master
        .process
        .until_logged("cannot watch fpgaregions")
        .await;
    let reply = post(&master, b"{}").await;
    assert!(
        reply.starts_with("HTTP/1.1 503") && reply.contains("fpgaregions"),
        "{reply}"
    );
    assert_eq!(master.http("/readyz").await.0, 503);

    allow(&all).await;
    master.until_ready().await;
    assert!(post(&master, b"{}").await.starts_with("HTTP/1.1 400"));
}
