//! Running nodemark: probes, metrics, signals, gRPC tools, and version skew.

use std::sync::Arc;

use serde_json::json;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{
    Cluster, Host, Master, Process, Proxy, RawWorker, feature, http_get, run, until,
    v1::{self, ack, master_message, report_service_server as server, worker_message},
};

#[tokio::test]
async fn a_worker_waits_for_its_token_and_its_master_and_never_exits() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    master.process.kill().await;
    let host = Host::new(&cluster, "n0").await;
    std::fs::remove_file(&host.token_file).unwrap();
    let mut worker = Process::start(host.command(&master).arg("--http-listen=127.0.0.1:0"));
    let port = worker.port("--http-listen").await;
    worker.until_logged("n0.token").await;
    cluster.file("n0.token", &cluster.worker_token("n0").await);
    worker.until_logged("cannot reach the master").await;
    assert_eq!(
        (
            http_get(port, "/healthz").await.0,
            http_get(port, "/readyz").await.0
        ),
        (200, 503)
    );

    host.write_features("while-away");
    master.start_again().await;
    cluster
        .until_label("n0", &feature("while-away"), Some("true"))
        .await;
    master.process.kill().await;
    until("the worker notices", async || {
        http_get(port, "/metrics")
            .await
            .1
            .contains("nodemark_worker_connected 0")
    })
    .await;
    assert_eq!(http_get(port, "/readyz").await.0, 200);

    worker.terminate();
    assert_eq!(worker.exit_code().await, Some(0));
}

#[tokio::test]
async fn sigterm_lets_writes_finish() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let mut master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.until_ready().await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    proxy.hold(Proxy::NODE_PATCHES);
    worker.report(&[("gpu", "true")]).await;
    proxy.until_held(1).await;

    master.process.terminate();
    assert_eq!(
        worker.next_ack().await.unwrap_err().code(),
        Code::Unavailable
    );
    assert_eq!(master.http("/readyz").await.0, 503);
    proxy.open();
    assert_eq!(master.process.exit_code().await, Some(0));
    assert!(master.process.log().contains(r#""message":"updated""#));
    assert_eq!(cluster.labels("n0").await[&feature("gpu")], "true");
}

#[tokio::test]
async fn health_and_reflection_need_no_token() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut health = HealthClient::new(master.channel().await);
    until("it is serving", async || {
        health
            .check(HealthCheckRequest::default())
            .await
            .unwrap()
            .get_ref()
            .status()
            == ServingStatus::Serving
    })
    .await;

    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut reflection = ServerReflectionClient::new(master.channel().await);
    let mut replies = reflection
        .server_reflection_info(tokio_stream::once(list))
        .await
        .unwrap()
        .into_inner();
    let Some(MessageResponse::ListServicesResponse(listed)) =
        replies.message().await.unwrap().unwrap().message_response
    else {
        panic!("not a list")
    };
    for name in [
        "nodemark.v1.ReportService",
        "nodemark.v1.AdminService",
        "grpc.health.v1.Health",
    ] {
        assert!(
            listed.service.iter().any(|service| service.name == name),
            "{listed:?}"
        );
    }
}

#[tokio::test]
async fn equal_sets_are_uploaded_once_and_the_newer_of_two_streams_wins() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (mut first, mut twin) = (
        RawWorker::new(&cluster, &master, "n0").await,
        RawWorker::new(&cluster, &master, "n1").await,
    );
    let report = twin.build_report(&RawWorker::attributes([("gpu", "old")]), &[]);
    assert!(matches!(
        twin.send(report.clone()).await,
        Ok(ack::Result::Missing(_))
    ));
    first.report(&[("gpu", "old")]).await;
    assert!(matches!(
        twin.send(report).await,
        Ok(ack::Result::Accepted(_))
    ));
    assert_eq!(master.metric("feature_sets").await, 1);

    let mut second = RawWorker::connect(
        master.channel().await,
        "n0",
        &cluster.worker_token("n0").await,
    )
    .await
    .unwrap();
    second.report(&[("gpu", "new")]).await;
    assert_eq!(
        first
            .try_report(&[("gpu", "late")])
            .await
            .unwrap_err()
            .code(),
        Code::Aborted
    );
    assert_eq!(master.idle().await["connected"], 2);
    assert_eq!(cluster.labels("n0").await[&feature("gpu")], "new");
}

#[tokio::test]
async fn the_older_of_two_workers_takes_over_when_the_newer_disconnects() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write_features("gpu=old");
    let _older = host.worker(&master).await;
    let token = cluster.worker_token("n0").await;
    let newer = RawWorker::connect(master.channel().await, "n0", &token).await;
    let mut newer = newer.unwrap();
    newer.report(&[("gpu", "new")]).await;
    cluster
        .until_label("n0", &feature("gpu"), Some("new"))
        .await;
    drop(newer);
    cluster
        .until_label("n0", &feature("gpu"), Some("old"))
        .await;
}

/// An unknown field in a `oneof` decodes as `None`, so this test sends `None` to imitate a newer
/// worker.
#[tokio::test]
async fn the_master_works_with_a_newer_worker() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    worker.report(&[("old", "1")]).await;
    cluster.until_label("n0", &feature("old"), Some("1")).await;

    worker
        .outgoing
        .send(v1::WorkerMessage { kind: None })
        .await
        .unwrap();
    let field_99 = [0x98, 0x06, 0x01];
    let labels = [&RawWorker::attributes([("new", "1")])[..], &field_99].concat();
    let mut report = worker.build_report(&labels, &[]);
    report
        .sets
        .insert("future.set".into(), v1::SetReading { state: None });
    worker.upload(vec![labels]).await.unwrap();
    assert!(matches!(
        worker.send(report).await,
        Ok(ack::Result::Accepted(_))
    ));
    cluster.until_label("n0", &feature("new"), Some("1")).await;
    let labels = json!({feature("old"): "1", feature("new"): "1"});
    assert_eq!(
        master.node("n0").await["labels"],
        labels,
        "a state that is not understood removes nothing"
    );
}

/// A master that sends a message of an unknown kind before each acknowledgement.
struct NewerMaster;

#[tonic::async_trait]
impl server::ReportService for NewerMaster {
    type ConnectStream = ReceiverStream<Result<v1::MasterMessage, Status>>;

    async fn connect(
        &self,
        request: Request<Streaming<v1::WorkerMessage>>,
    ) -> Result<Response<Self::ConnectStream>, Status> {
        let (answers, outgoing) = mpsc::channel(2);
        tokio::spawn(async move {
            let mut incoming = request.into_inner();
            while let Some(Ok(v1::WorkerMessage {
                kind: Some(worker_message::Kind::Report(report)),
            })) = incoming.next().await
            {
                let ack = v1::Ack {
                    sequence: report.sequence,
                    result: Some(ack::Result::Accepted(v1::Accepted {})),
                };
                for kind in [None, Some(master_message::Kind::Ack(ack))] {
                    answers.send(Ok(v1::MasterMessage { kind })).await.unwrap();
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }

    async fn upload(
        &self,
        _: Request<v1::UploadRequest>,
    ) -> Result<Response<v1::UploadResponse>, Status> {
        Err(Status::internal("nothing was asked for"))
    }
}

#[tokio::test]
async fn a_worker_works_with_a_newer_master() {
    let identity = rcgen::generate_simple_self_signed(["nodemark-master".into()]).unwrap();
    #[expect(deprecated, reason = "as in the master")]
    let builder = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::ring::default_provider().into(),
    );
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let scratch = tempfile::tempdir().unwrap();
    std::fs::write(scratch.path().join("ca"), identity.cert.pem()).unwrap();
    std::fs::write(scratch.path().join("token"), "any").unwrap();
    let mut tls = builder
        .with_single_cert(vec![identity.cert.into()], identity.signing_key.into())
        .unwrap();
    tls.alpn_protocols = vec![b"h2".into()];

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        let stream = tokio_rustls::TlsAcceptor::from(Arc::new(tls))
            .accept(listener.accept().await.unwrap().0)
            .await
            .unwrap();
        let service = hyper_util::service::TowerToHyperService::new(
            server::ReportServiceServer::new(NewerMaster),
        );
        let http2 = hyper::server::conn::http2::Builder::new(hyper_util::rt::TokioExecutor::new());
        let _ = http2
            .serve_connection(hyper_util::rt::TokioIo::new(stream), service)
            .await;
    });
    let flags = [
        "--node-name=n0",
        "--host-root=.",
        "--ca-file=ca",
        "--token-file=token",
        "--oneshot",
        "--oneshot-timeout=20s",
    ];
    run(crate::support::nodemark(&["worker", "--master", &address])
        .args(flags)
        .current_dir(&scratch))
    .await
    .ok();
}
