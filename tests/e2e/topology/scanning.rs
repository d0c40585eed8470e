//! The worker's part: when it looks, and what it makes of a kubelet that misbehaves.

use std::{fs, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    time::{Instant, interval},
};
use tokio_rustls::TlsAcceptor;

use super::{
    NO_INTERVAL, QUICK, RESOURCE, Site,
    kubelet::{
        Kubelet,
        api::{ContainerDevices, NumaNode, TopologyInfo},
        pod,
    },
};
use crate::support::{Process, http_get, until};

async fn metric(worker: &Process, series: &str) -> u64 {
    let (_, text) = http_get(worker.port("--http-listen").await, "/metrics").await;
    let prefix = format!("nodemark_worker_topology_{series} ");
    let value = text.lines().find_map(|line| line.strip_prefix(&prefix));
    value.map_or(0, |value| value.parse().unwrap())
}

fn device(resource: &str, node: i64) -> ContainerDevices {
    ContainerDevices {
        resource_name: resource.into(),
        device_ids: vec![format!("on-{node}")],
        topology: Some(TopologyInfo {
            nodes: vec![NumaNode { id: node }],
        }),
    }
}

fn policy(object: &Value) -> &Value {
    &object["topologyPolicies"][0]
}

#[tokio::test]
async fn a_pod_that_goes_without_a_change_of_any_file_is_seen_at_the_next_tick() {
    let site = Site::new().await;
    site.kubelet.pin(&[1]);
    let worker = site.worker(&[QUICK]).await;
    site.until_free_cpus("2").await;
    site.kubelet.state.lock().pods.clear();
    site.until_free_cpus("3").await;
    assert_eq!(metric(&worker, r#"scans_total{trigger="change"}"#).await, 0);
}

#[tokio::test]
async fn a_state_file_that_is_ahead_of_the_api_is_followed_up() {
    let site = Site::new().await;
    let _worker = site.worker(&[NO_INTERVAL]).await;
    site.kubelet.change(|_| {});
    site.until_scans(1).await;
    site.kubelet.state.lock().pods = vec![pod(&[1])];
    site.until_free_cpus("2").await;
}

#[tokio::test]
async fn late_devices_appear_unless_misplaced_or_excluded() {
    let site = Site::new().await;
    let config = site.cluster.file("topology.yaml", "#excludeList:\n");
    let _worker = site
        .worker(&[NO_INTERVAL, "--topology-config", &config])
        .await;
    let devices = vec![device("a.io/nic", 8), device("a.io/nic", 5)];
    site.kubelet
        .change(|state| state.allocatable.devices = devices);
    let one = json!({"name": "a.io/nic", "capacity": "1", "allocatable": "1", "available": "1"});
    let has_it = |object: &Value| object["zones"][1]["resources"][0] == one;
    site.until("the device is there", has_it).await;
    (site.cluster).file("topology.yaml", "excludeList: {n0: [a.io/nic]}");
    site.until("it is left out", |it| !has_it(it)).await;
}

#[tokio::test]
async fn a_worker_that_starts_on_a_bad_edit_of_the_exclude_list_runs_on_the_last_good_one() {
    let site = Site::new().await;
    let write = |text| site.cluster.file("topology.yaml", text);
    let flags = ["--topology-config", &write("excludeList: {n0: [cpu]}")];
    let has_cpus = |object: &Value| object["zones"].to_string().contains(r#""cpu""#);
    site.worker(&flags).await.kill().await;

    write("excludeLists: {n0: [cpu]}");
    let worker = site.worker(&flags).await;
    site.until_warned("excludeLists: unknown key").await;
    let port = worker.port("--http-listen").await;
    let metrics = crate::support::http_get(port, "/metrics").await.1;
    assert!(metrics.contains("nodemark_worker_config_error 1\n"));
    site.master.idle().await;
    assert!(!has_cpus(&site.object("n0").await));
    write("{}");
    site.until("the CPUs are there", has_cpus).await;
}

#[tokio::test]
async fn a_thousand_file_events_in_a_second_cause_a_handful_of_scans() {
    let site = Site::new().await;
    let worker = site.worker(&[NO_INTERVAL]).await;
    let (before, start) = (site.kubelet.lists(), Instant::now());
    let mut pace = interval(Duration::from_millis(1));
    for _ in 0..999 {
        site.kubelet.change(|_| {});
        pace.tick().await;
    }
    site.kubelet.pin(&[1, 2, 3]);
    let took = start.elapsed();
    site.until_free_cpus("0").await;
    let follow_ups = async || metric(&worker, r#"scans_total{trigger="follow_up"}"#).await;
    until("it is over", async || follow_ups().await >= 2).await;
    let scans = site.kubelet.lists() - before;
    eprintln!("1,000 changes in {took:?} caused {scans} scans");
    // On a busy machine the storm has gaps, and each ends a burst.
    assert!(scans <= 20, "{scans} scans in {took:?}");
}

#[tokio::test]
async fn a_kubelet_that_is_down_slow_or_senseless_leaves_the_last_good_object() {
    let mut site = Site::new().await;
    site.kubelet.pin(&[1]);
    let mut worker = site.worker(&[NO_INTERVAL]).await;
    let audit = site.cluster.audit().await;
    let faults: [(fn(&mut Kubelet), _); 5] = [
        (Kubelet::stop, "cannot reach the kubelet"),
        (|it| it.state.lock().hangs = true, "did not answer within"),
        (|it| it.pin(&[-1]), "a CPU with a negative ID"),
        (
            |it| it.state.lock().allocatable.devices = vec![device("no name", 0)],
            "is not a name that a resource",
        ),
        (
            |it| it.state.lock().pods[0].name = "x".repeat(16 << 20),
            "message length too large",
        ),
    ];
    for (cause, words) in faults {
        let failures = metric(&worker, "scan_failures_total").await;
        cause(&mut site.kubelet);
        site.kubelet.change(|_| {});
        site.until_warned(words).await;
        assert!(metric(&worker, "scan_failures_total").await > failures);
        assert_eq!(metric(&worker, "stale").await, 1);

        site.kubelet.change(|state| {
            (state.hangs, state.pods) = (false, vec![pod(&[1])]);
            state.allocatable.devices.clear();
        });
        site.kubelet.serve();
        until("all is well", async || site.warnings().await == "[]").await;
        assert_eq!(metric(&worker, "stale").await, 0);
    }

    // Nor does it help if nobody remembers the last good scan.
    site.kubelet.stop();
    worker.kill().await;
    site.master.restart().await;
    let _worker = site.launch(&[NO_INTERVAL]);
    site.until_warned("cannot reach the kubelet").await;
    site.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);
}

#[tokio::test]
async fn a_new_worker_does_not_believe_a_new_kubelet_that_has_yet_to_load_its_pods() {
    let mut site = Site::new().await;
    site.kubelet.pin(&[1]);
    site.host.write("var/lib/kubelet/pods/uid/etc-hosts", "");
    site.worker(&[NO_INTERVAL]).await.kill().await;
    let audit = site.cluster.audit().await;
    site.kubelet.change(|state| state.pods.clear());
    site.kubelet.serve();
    let worker = site.launch(&[NO_INTERVAL]);
    worker.until_logged("lists less than it should").await;
    site.kubelet.pin(&[1]);
    worker.until_logged("the topology is current").await;
    site.kubelet.pin(&[1, 2]);
    site.until_free_cpus("1").await;
    site.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await.len(), 1);
}

#[tokio::test]
async fn without_the_kubelets_config_the_zones_are_published_and_the_status_says_so() {
    let site = Site::new().await;
    let config = site.host.root.join("var/lib/kubelet/config.yaml");
    fs::remove_file(&config).unwrap();
    let _worker = site.worker(&[QUICK]).await;
    site.until_warned("policy and scope are left out").await;
    let object = site.object("n0").await;
    assert!(object["attributes"].is_null() && policy(&object).is_null());

    fs::write(&config, "kind: KubeletConfiguration").unwrap();
    site.until("it has a policy", |it| policy(it) == "None")
        .await;
    fs::write(&config, "[").unwrap();
    site.until_warned("the last policy and scope that were read stand")
        .await;
    assert_eq!(policy(&site.object("n0").await), "None");
}

/// Serves `/configz` to the token `secret`. Returns its URI and its certificate.
async fn configz() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "ring is the one TLS stack here")]
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    );
    let tls = tls
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let tls = tls.with_single_cert(vec![made.cert.der().clone()], key);
    let tls = TlsAcceptor::from(Arc::new(tls.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let uri = format!("https://{}/configz", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(mut stream) = tls.accept(stream).await else {
                continue;
            };
            let mut request = Vec::new();
            stream.read_buf(&mut request).await.unwrap();
            while !request.ends_with(b"\r\n\r\n") {
                request.push(stream.read_u8().await.unwrap());
            }
            let request = String::from_utf8(request).unwrap();
            let is_let_in =
                request.starts_with("GET /configz ") && request.contains("Bearer secret\r");
            let config = json!({"kubeletconfig": {"topologyManagerPolicy": "restricted", "topologyManagerScope": "pod"}});
            let status = if is_let_in { 200 } else { 403 };
            let answer = format!("HTTP/1.0 {status} -\r\n\r\n{config}");
            stream.write_all(answer.as_bytes()).await.unwrap();
            let _ = stream.shutdown().await;
        }
    });
    (uri, made.cert.pem())
}

#[tokio::test]
async fn a_uri_is_believed_only_with_the_right_certificate() {
    let site = Site::new().await;
    let (uri, certificate) = configz().await;
    let ca = site.cluster.file("kubelet.crt", &configz().await.1);
    let token = site.cluster.file("kubelet.token", "other");
    let flags = [
        ["--kubelet-config-uri", &uri],
        ["--kubelet-ca-file", &ca],
        ["--kubelet-token-file", &token],
    ];
    let _worker = site.worker(&flags.concat()).await;
    site.until_warned("invalid peer certificate").await;
    let from_file = "SingleNUMANodeContainerLevel";
    assert_eq!(policy(&site.object("n0").await), from_file);

    site.cluster.file("kubelet.crt", &certificate);
    site.until_warned("403 Forbidden").await;
    site.cluster.file("kubelet.token", "secret\n");
    site.until("the URI is heard", |it| policy(it) == "RestrictedPodLevel")
        .await;
    assert_eq!(site.warnings().await, "[]");
}
