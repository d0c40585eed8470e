//! The worker's part: when it scans, and how it handles a kubelet that misbehaves.

use std::{fs, sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    time::{Instant, interval},
};
use tokio_rustls::TlsAcceptor;

use super::{
    Fixture, NO_INTERVAL, RESOURCE, SHORT_INTERVAL,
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
async fn a_pod_that_ends_without_a_file_change_is_noticed_by_the_periodic_scan() {
    let fixture = Fixture::new().await;
    fixture.kubelet.pin(&[1]);
    let worker = fixture.worker(&[SHORT_INTERVAL]).await;
    fixture.until_free_cpus("2").await;
    fixture.kubelet.state.lock().pods.clear();
    fixture.until_free_cpus("3").await;
    assert_eq!(metric(&worker, r#"scans_total{trigger="change"}"#).await, 0);
}

#[tokio::test]
async fn a_follow_up_scan_catches_an_api_that_lags_behind_the_state_file() {
    let fixture = Fixture::new().await;
    let _worker = fixture.worker(&[NO_INTERVAL]).await;
    fixture.kubelet.change(|_| {});
    fixture.until_scans(1).await;
    fixture.kubelet.state.lock().pods = vec![pod(&[1])];
    fixture.until_free_cpus("2").await;
}

#[tokio::test]
async fn late_devices_appear_unless_misplaced_or_excluded() {
    let fixture = Fixture::new().await;
    let config = fixture.cluster.file("topology.yaml", "#excludeList:\n");
    let _worker = fixture
        .worker(&[NO_INTERVAL, "--topology-config", &config])
        .await;
    let devices = vec![device("a.io/nic", 8), device("a.io/nic", 5)];
    fixture
        .kubelet
        .change(|state| state.allocatable.devices = devices);
    let one = json!({"name": "a.io/nic", "capacity": "1", "allocatable": "1", "available": "1"});
    let has_it = |object: &Value| object["zones"][1]["resources"][0] == one;
    fixture.until("the device is there", has_it).await;
    (fixture.cluster).file("topology.yaml", "excludeList: {n0: [a.io/nic]}");
    fixture.until("it is left out", |it| !has_it(it)).await;
}

#[tokio::test]
async fn a_worker_that_starts_on_a_bad_edit_of_the_exclude_list_runs_on_the_last_good_one() {
    let fixture = Fixture::new().await;
    let write = |text| fixture.cluster.file("topology.yaml", text);
    let flags = ["--topology-config", &write("excludeList: {n0: [cpu]}")];
    let has_cpus = |object: &Value| object["zones"].to_string().contains(r#""cpu""#);
    fixture.worker(&flags).await.kill().await;

    write("excludeLists: {n0: [cpu]}");
    let worker = fixture.worker(&flags).await;
    fixture.until_warned("excludeLists: unknown key").await;
    let port = worker.port("--http-listen").await;
    let metrics = crate::support::http_get(port, "/metrics").await.1;
    assert!(metrics.contains("nodemark_worker_config_error 1\n"));
    fixture.master.idle().await;
    assert!(!has_cpus(&fixture.object("n0").await));
    write("{}");
    fixture.until("the CPUs are there", has_cpus).await;
}

#[tokio::test]
async fn a_thousand_file_events_in_a_second_cause_a_handful_of_scans() {
    let fixture = Fixture::new().await;
    let worker = fixture.worker(&[NO_INTERVAL]).await;
    let (before, start) = (fixture.kubelet.lists(), Instant::now());
    let mut pace = interval(Duration::from_millis(1));
    for _ in 0..999 {
        fixture.kubelet.change(|_| {});
        pace.tick().await;
    }
    fixture.kubelet.pin(&[1, 2, 3]);
    let took = start.elapsed();
    fixture.until_free_cpus("0").await;
    let follow_ups = async || metric(&worker, r#"scans_total{trigger="follow_up"}"#).await;
    until("it is over", async || follow_ups().await >= 2).await;
    let scans = fixture.kubelet.lists() - before;
    eprintln!("1,000 changes in {took:?} caused {scans} scans");
    // On a busy machine the events have gaps, and each gap ends a burst and causes a scan.
    assert!(scans <= 20, "{scans} scans in {took:?}");
}

#[tokio::test]
async fn the_last_good_object_stays_while_the_kubelet_is_down_slow_or_invalid() {
    let mut fixture = Fixture::new().await;
    fixture.kubelet.pin(&[1]);
    let mut worker = fixture.worker(&[NO_INTERVAL]).await;
    let audit = fixture.cluster.audit().await;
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
    for (cause, expected_text) in faults {
        let failures = metric(&worker, "scan_failures_total").await;
        cause(&mut fixture.kubelet);
        fixture.kubelet.change(|_| {});
        fixture.until_warned(expected_text).await;
        assert!(metric(&worker, "scan_failures_total").await > failures);
        assert_eq!(metric(&worker, "stale").await, 1);

        fixture.kubelet.change(|state| {
            (state.hangs, state.pods) = (false, vec![pod(&[1])]);
            state.allocatable.devices.clear();
        });
        fixture.kubelet.serve();
        until("all is well", async || fixture.warnings().await == "[]").await;
        assert_eq!(metric(&worker, "stale").await, 0);
    }

    // Nothing is written even after a restart of both worker and master, which loses the last good
    // scan.
    fixture.kubelet.stop();
    worker.kill().await;
    fixture.master.restart().await;
    let _worker = fixture.launch(&[NO_INTERVAL]);
    fixture.until_warned("cannot reach the kubelet").await;
    fixture.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);
}

#[tokio::test]
async fn a_new_worker_ignores_a_restarted_kubelet_until_it_has_loaded_its_pods() {
    let mut fixture = Fixture::new().await;
    fixture.kubelet.pin(&[1]);
    fixture.host.write("var/lib/kubelet/pods/uid/etc-hosts", "");
    fixture.worker(&[NO_INTERVAL]).await.kill().await;
    let audit = fixture.cluster.audit().await;
    fixture.kubelet.change(|state| state.pods.clear());
    fixture.kubelet.serve();
    let worker = fixture.launch(&[NO_INTERVAL]);
    worker.until_logged("lists less than it should").await;
    fixture.kubelet.pin(&[1]);
    worker.until_logged("the topology is current").await;
    fixture.kubelet.pin(&[1, 2]);
    fixture.until_free_cpus("1").await;
    fixture.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await.len(), 1);
}

#[tokio::test]
async fn without_the_kubelets_config_the_zones_are_published_and_the_status_says_so() {
    let fixture = Fixture::new().await;
    let config = fixture.host.root.join("var/lib/kubelet/config.yaml");
    fs::remove_file(&config).unwrap();
    let _worker = fixture.worker(&[SHORT_INTERVAL]).await;
    fixture.until_warned("policy and scope are left out").await;
    let object = fixture.object("n0").await;
    assert!(object["attributes"].is_null() && policy(&object).is_null());

    fs::write(&config, "kind: KubeletConfiguration").unwrap();
    fixture
        .until("it has a policy", |it| policy(it) == "None")
        .await;
    fs::write(&config, "[").unwrap();
    fixture
        .until_warned("the last policy and scope that were read stand")
        .await;
    assert_eq!(policy(&fixture.object("n0").await), "None");
}

/// Serves `/configz` to callers with the token `secret`, at a loopback address. Returns its URI,
/// as Kubernetes would expand it from `$(NODE_IP)`, and its certificate.
async fn configz(address: &str) -> (String, String) {
    let made = rcgen::generate_simple_self_signed([address.into()]).unwrap();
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
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let uri = format!("https://{address}:{port}/configz");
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
            let is_authorized =
                request.starts_with("GET /configz ") && request.contains("Bearer secret\r");
            let config = json!({"kubeletconfig": {"topologyManagerPolicy": "restricted", "topologyManagerScope": "pod"}});
            let status = if is_authorized { 200 } else { 403 };
            let answer = format!("HTTP/1.0 {status} -\r\n\r\n{config}");
            stream.write_all(answer.as_bytes()).await.unwrap();
            let _ = stream.shutdown().await;
        }
    });
    (uri, made.cert.pem())
}

#[tokio::test]
async fn the_kubelet_config_uri_is_trusted_only_with_the_right_certificate() {
    let fixture = Fixture::new().await;
    let (uri, certificate) = configz("127.0.0.1").await;
    let ca = fixture
        .cluster
        .file("kubelet.crt", &configz("127.0.0.1").await.1);
    let token = fixture.cluster.file("kubelet.token", "other");
    let flags = [
        ["--kubelet-config-uri", &uri],
        ["--kubelet-ca-file", &ca],
        ["--kubelet-token-file", &token],
    ];
    let _worker = fixture.worker(&flags.concat()).await;
    fixture.until_warned("invalid peer certificate").await;
    let from_file = "SingleNUMANodeContainerLevel";
    assert_eq!(policy(&fixture.object("n0").await), from_file);

    fixture.cluster.file("kubelet.crt", &certificate);
    fixture.until_warned("403 Forbidden").await;
    fixture.cluster.file("kubelet.token", "secret\n");
    fixture
        .until("the URI is heard", |it| policy(it) == "RestrictedPodLevel")
        .await;
    assert_eq!(fixture.warnings().await, "[]");
}

#[tokio::test]
async fn the_kubelet_config_uri_may_have_a_bare_ipv6_address() {
    let fixture = Fixture::new().await;
    let (uri, certificate) = configz("::1").await;
    let ca = fixture.cluster.file("kubelet.crt", &certificate);
    let token = fixture.cluster.file("kubelet.token", "secret");
    let flags = [
        ["--kubelet-config-uri", &uri],
        ["--kubelet-ca-file", &ca],
        ["--kubelet-token-file", &token],
    ];
    let _worker = fixture.worker(&flags.concat()).await;
    fixture
        .until("the URI is heard", |it| policy(it) == "RestrictedPodLevel")
        .await;
}
