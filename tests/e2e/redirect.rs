//! Workers and admins reach the leader, whichever master they connect to first.

use std::{convert::Infallible, sync::Arc};

use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rcgen::{CertifiedKey, KeyPair};
use serde_json::{Value, json};
use tokio::{net::TcpListener, time::Instant};
use tokio_rustls::TlsAcceptor;
use tonic::{Status, metadata::MetadataMap};

use crate::support::{Cluster, Host, Master, Output, Process, feature, nodemark, run, until};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/nodemark/leases";

/// A fake standby that refuses every call, and redirects to whichever leader the test sets.
struct FakeStandby {
    address: String,
    state: Arc<Mutex<StandbyState>>,
}

#[derive(Default)]
struct StandbyState {
    leader: Option<String>,
    calls: Vec<(Instant, MetadataMap)>,
}

impl FakeStandby {
    async fn start(identity: &CertifiedKey<KeyPair>) -> Self {
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        #[expect(deprecated, reason = "ring is the only provider here")]
        let mut config = rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".into()];
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let state = Arc::<Mutex<StandbyState>>::default();
        let shared = state.clone();
        let refuse = service_fn(move |request: http::Request<_>| {
            let mut state = shared.lock();
            let metadata = MetadataMap::from_headers(request.headers().clone());
            state.calls.push((Instant::now(), metadata));
            let mut status = Status::unavailable("a signpost");
            if let Some(leader) = &state.leader {
                (status.metadata_mut()).insert("nodemark-leader", leader.parse().unwrap());
            }
            std::future::ready(Ok::<_, Infallible>(status.into_http::<axum::body::Body>()))
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Ok(stream) = acceptor.accept(stream).await {
                    let server = http2::Builder::new(TokioExecutor::new());
                    tokio::spawn(server.serve_connection(TokioIo::new(stream), refuse.clone()));
                }
            }
        });
        Self { address, state }
    }

    fn redirect_to(&self, leader: &str) {
        self.state.lock().leader = Some(leader.into());
    }

    async fn until_calls(&self, count: usize) {
        until(&format!("{count} calls are refused"), async || {
            self.state.lock().calls.len() >= count
        })
        .await;
    }
}

/// Starts a master with a certificate of its own, which is returned. Its CA bundle has that
/// certificate and `other`.
async fn master_with_extra_ca(cluster: &Cluster, other: &str) -> (Master, CertifiedKey<KeyPair>) {
    let own = rcgen::generate_simple_self_signed(["nodemark-master".into()]).unwrap();
    let flags = [
        "--tls-cert-file",
        &cluster.file("own.crt", &own.cert.pem()),
        "--tls-key-file",
        &cluster.file("own.key", &own.signing_key.serialize_pem()),
        "--tls-ca-file",
        &cluster.file("both.crt", &(own.cert.pem() + other)),
    ];
    (Master::start(cluster, &flags).await, own)
}

async fn admin(cluster: &Cluster, arguments: &[&str]) -> Output {
    run(nodemark(&["admin"])
        .args(arguments)
        .env("KUBECONFIG", cluster.kubeconfig()))
    .await
}

#[tokio::test]
async fn a_worker_backs_off_from_a_redirect_loop_and_verifies_the_leaders_certificate() {
    let cluster = Cluster::acquire().await;
    let elsewhere = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (master, identity) = master_with_extra_ca(&cluster, &elsewhere.cert.pem()).await;
    let (standby, impostor) = (
        FakeStandby::start(&identity).await,
        FakeStandby::start(&elsewhere).await,
    );
    let host = Host::new(&cluster, "n0").await;

    standby.redirect_to(&standby.address);
    let worker = Process::start(host.command(&master).args(["--master", &standby.address]));
    // Each attempt makes two calls, and three backoffs take at least 280 ms.
    standby.until_calls(7).await;
    let times: Vec<_> = standby.state.lock().calls.iter().map(|it| it.0).collect();
    assert!((times[6] - times[0]).as_millis() >= 280, "{times:?}");

    // The impostor's certificate is trusted and valid for its address, but not for the Service's
    // name.
    standby.redirect_to(&impostor.address);
    worker.until_logged("not valid for name").await;
    assert!(impostor.state.lock().calls.is_empty());

    standby.redirect_to(&master.address);
    master.until_reports(1).await;
}

#[tokio::test]
async fn an_admin_command_waits_for_a_leader_and_sends_the_users_name() {
    let cluster = Cluster::acquire().await;
    let (master, identity) = master_with_extra_ca(&cluster, "").await;
    let standby = FakeStandby::start(&identity).await;
    let arguments = ["pause", "-o", "json", "--master", &standby.address];
    let (output, ()) = tokio::join!(admin(&cluster, &arguments), async {
        standby.until_calls(2).await;
        standby.redirect_to("not an address");
        standby.until_calls(3).await;
        standby.redirect_to(&standby.address);
        standby.until_calls(5).await;
        standby.redirect_to(&master.address);
    });
    assert_eq!(output.json()["paused"], true);

    let me = cluster.kubectl(&["auth", "whoami", "-o", "json"]).await;
    let me: Value = serde_json::from_str(&me).unwrap();
    let state = standby.state.lock();
    let sent = state.calls[0].1.get_bin("nodemark-user-bin").unwrap();
    assert_eq!(
        sent.to_bytes().unwrap(),
        me["status"]["userInfo"]["username"].as_str().unwrap()
    );
}

#[tokio::test]
async fn an_admin_command_explains_why_it_cannot_reach_the_leader() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    // A master runs once, only to publish the CA.
    drop(Master::start(&cluster, &[]).await);
    let status = async || admin(&cluster, &["status", "--instance=other"]).await;
    status().await.fails(
        1,
        &["no Lease nodemark/nodemark-master.other", "--instance"],
    );

    // The port is bound, so that nothing else can take it, but it does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let annotations = json!({"nodemark.io/address": socket.local_addr().unwrap().to_string()});
    let metadata = json!({"name": "nodemark-master.other", "annotations": annotations});
    let spec = json!({"renewTime": "2020-01-01T00:00:00.000000Z"});
    let lease = json!({"metadata": metadata, "spec": spec});
    cluster.send("POST", LEASES, lease).await;
    status().await.fails(1, &["no master holds", "get pods"]);

    let held = json!({"spec": {"holderIdentity": "master-7_1f"}});
    let path = format!("{LEASES}/nodemark-master.other");
    cluster.send("PATCH", &path, held).await;
    status()
        .await
        .fails(1, &["pod nodemark/master-7", "is not there"]);

    // Of the permissions that an admin needs, the master's account has only that to read the Lease.
    // A worker's account lacks even that.
    let ca = cluster.scratch.path().join("ca.crt");
    let token = cluster.file("token", "unused");
    for (account, cause) in [
        ("nodemark-master", "cannot forward a port"),
        ("nodemark-worker", "cannot read Lease"),
    ] {
        let mut command = nodemark(&["admin", "status", "--instance=other", "--ca-file"]);
        command.arg(&ca).args(["--token-file", &token]);
        run(command.env("KUBECONFIG", cluster.kubeconfig_of(account).await))
            .await
            .fails(1, &[cause, "forbidden", "nodemark-admin-login"]);
    }
}

#[tokio::test]
async fn workers_and_admins_follow_a_redirect_and_survive_a_failover() {
    let cluster = Cluster::acquire().await;
    let mut leader = Master::start(&cluster, &["--pod-name=one"]).await;
    leader.until_metric("leader", 1).await;
    let standby = Master::start(&cluster, &["--pod-name=two"]).await;
    let (host, once) = (
        Host::new(&cluster, "n0").await,
        Host::new(&cluster, "n1").await,
    );
    let worker = host.worker(&standby).await;
    assert!(worker.log().contains(&leader.address));
    once.oneshot(&standby).await.ok();
    leader.until_reports(2).await;
    leader.until_metric("workers_connected", 1).await;
    assert_eq!(standby.status().await["connected"], 1);
    // There is no such pod, so the command falls back to the address in the Lease.
    let status = admin(&cluster, &["status", "-o", "json"]).await.json();
    assert_eq!(status["connected"], 1);

    leader.process.terminate();
    host.write_features("after=handover");
    let (by_standby, by_lease) =
        tokio::join!(standby.admin(&["requeue"]), admin(&cluster, &["requeue"]));
    by_standby.ok();
    by_lease.ok();
    cluster
        .until_label("n0", &feature("after"), Some("handover"))
        .await;
    assert_eq!(leader.process.exit_code().await, Some(0));
    assert!(
        worker
            .log()
            .contains(&format!(r#""master":"{}""#, standby.address))
    );
}
