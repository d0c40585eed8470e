//! Authentication and authorization. Promise: a worker can report only for its own node.

use serde_json::json;
use tonic::{Code, transport::Channel};

use crate::support::{
    Cluster, Host, Master, Process, RawWorker, feature, run, until,
    v1::{self, admin_service_client::AdminServiceClient, worker_message},
    with_token,
};

#[tokio::test]
async fn a_bad_token_is_refused_with_the_matching_status() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    cluster.add_node("n0").await;
    let good = cluster.worker_token("n0").await;
    let bound = json!({"apiVersion": "v1", "kind": "Node", "name": "n0"});
    let mint = async |account, audience, bound| {
        cluster
            .token(
                account,
                json!({"audiences": [audience], "boundObjectRef": bound}),
            )
            .await
    };
    let forged = format!(
        "{}.{}",
        cluster.worker_token("n1").await.rsplit_once('.').unwrap().0,
        good.rsplit_once('.').unwrap().1
    );
    let revoked = cluster.worker_token("revoked").await;
    cluster
        .kubectl(&[
            "-n",
            "nodemark",
            "delete",
            "pod",
            "--field-selector=spec.nodeName=revoked",
            "--force",
        ])
        .await;

    let cases = [
        (
            String::new(),
            Code::Unauthenticated,
            "authorization: Bearer",
        ),
        (
            "admin".into(),
            Code::Unauthenticated,
            "not a ServiceAccount's",
        ),
        (forged, Code::Unauthenticated, "signature"),
        (revoked, Code::Unauthenticated, "not valid"),
        (
            cluster.with_lifetime(&good, -5),
            Code::Unauthenticated,
            "expired",
        ),
        (
            mint("nodemark-worker", "other", bound.clone()).await,
            Code::Unauthenticated,
            "audience",
        ),
        (
            mint("nodemark-admin", "nodemark", bound.clone()).await,
            Code::PermissionDenied,
            "nodemark-admin, not of",
        ),
        (
            mint("nodemark-worker", "nodemark", json!(null)).await,
            Code::PermissionDenied,
            "names no node; bind it to a pod that has a node or, from Kubernetes 1.31, to a Node",
        ),
    ];
    for (token, code, cause) in cases {
        let status = RawWorker::connect(master.channel().await, "n0", &token)
            .await
            .err()
            .expect(cause);
        assert!(
            status.code() == code && status.message().contains(cause),
            "{cause}: {status:?}"
        );
    }
    let plaintext = Channel::from_shared(format!("http://{}", master.address))
        .unwrap()
        .connect()
        .await
        .unwrap();
    let status = RawWorker::connect(plaintext, "n0", &good)
        .await
        .err()
        .unwrap();
    assert!(
        status.code() == Code::Unauthenticated && status.message().contains("TLS"),
        "{status:?}"
    );
    assert_eq!(master.status().await["connected"], 0);

    for token in [good, mint("nodemark-worker", "nodemark", bound).await] {
        RawWorker::connect(master.channel().await, "n0", &token)
            .await
            .unwrap()
            .report(&[])
            .await;
    }
}

#[tokio::test]
async fn a_worker_cannot_report_for_another_node_and_has_no_rbac_permissions() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (mine, other) = (
        Host::new(&cluster, "mine").await,
        Host::new(&cluster, "other").await,
    );
    let audit = cluster.audit().await;
    let impostor = Host {
        token_file: mine.token_file.clone(),
        ..other
    };
    impostor
        .oneshot(&master)
        .await
        .fails(1, &["PermissionDenied", "speaks for node mine"]);

    let mut worker = RawWorker::connect(
        master.channel().await,
        "mine",
        &cluster.worker_token("mine").await,
    )
    .await
    .unwrap();
    let swap = worker_message::Kind::Token(cluster.worker_token("other").await);
    worker
        .outgoing
        .send(v1::WorkerMessage { kind: Some(swap) })
        .await
        .unwrap();
    assert_eq!(
        worker.next_ack().await.unwrap_err().code(),
        Code::PermissionDenied
    );
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    let permissions = async |account: &str| {
        let user = format!("--as=system:serviceaccount:nodemark:{account}");
        let mut lines: Vec<String> = cluster
            .kubectl(&["auth", "can-i", "--list", "-n", "nodemark", &user])
            .await
            .lines()
            .map(Into::into)
            .collect();
        lines.sort();
        lines
    };
    assert_eq!(
        permissions("nodemark-worker").await,
        permissions("an-account-with-no-role").await
    );
}

#[tokio::test]
async fn a_stream_ends_with_its_token_unless_a_fresh_one_is_sent() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let token = cluster.worker_token("n0").await;
    cluster.file("n0.token", &cluster.with_lifetime(&token, 7));
    let worker = host.worker(&master).await;
    cluster.file("n0.token", &token);

    // This stream gets no fresh token. It ends after the real worker's first token has expired, so
    // it serves as a timer.
    let short = cluster.with_lifetime(&cluster.worker_token("n1").await, 8);
    let mut witness = RawWorker::connect(master.channel().await, "n1", &short)
        .await
        .unwrap();
    let end = witness.next_ack().await.unwrap_err();
    assert_eq!(
        (end.code(), end.message()),
        (Code::Unauthenticated, "the token has expired")
    );

    host.write_features("still-here");
    cluster
        .until_label("n0", &feature("still-here"), Some("true"))
        .await;
    assert!(!worker.log().contains("trying again"), "the stream broke");
}

#[tokio::test]
async fn every_admin_call_is_checked_against_rbac() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    cluster
        .apply(
            "---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: viewer, namespace: nodemark}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: person, namespace: nodemark}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: viewer, namespace: nodemark}
rules: [{apiGroups: [nodemark.io], resources: [pool], verbs: [get]}]
",
        )
        .await;
    for (role, account) in [("viewer", "viewer"), ("nodemark-admin-login", "person")] {
        let (role, subject) = (
            format!("--role={role}"),
            format!("--serviceaccount=nodemark:{account}"),
        );
        cluster
            .kubectl(&[
                "-n",
                "nodemark",
                "create",
                "rolebinding",
                account,
                &role,
                &subject,
            ])
            .await;
    }
    until("the viewer may look", async || {
        master
            .admin(&["status", "--service-account=viewer"])
            .await
            .code
            == 0
    })
    .await;
    master
        .admin(&["nodes", "--service-account=viewer"])
        .await
        .ok();
    for change in [
        &["pause"][..],
        &["resume"],
        &["resize", "1"],
        &["requeue"],
        &["forget", "n0"],
    ] {
        let output = master
            .admin(&[change, &["--service-account=viewer"]].concat())
            .await;
        output.fails(1, &["PermissionDenied", "viewer may not update"]);
    }
    master
        .admin(&["status", "--service-account=nodemark-worker"])
        .await
        .fails(1, &["PermissionDenied", "may not get"]);

    // The master does not accept credentials that are meant for the API server.
    let mut client = AdminServiceClient::new(master.channel().await);
    for token in [
        "",
        "admin",
        &cluster
            .token("nodemark-admin", json!({"audiences": []}))
            .await,
    ] {
        let refusal = client
            .pause(with_token(token, v1::PauseRequest::default()))
            .await
            .unwrap_err();
        assert_eq!(refusal.code(), Code::Unauthenticated, "{refusal:?}");
    }
    assert_eq!(master.status().await["paused"], false);

    master
        .admin(&[
            "pause",
            "--kubeconfig",
            &cluster.kubeconfig_of("person").await,
        ])
        .await
        .ok();
    let outsider = cluster.kubeconfig_of("viewer").await;
    master
        .admin(&["status", "--kubeconfig", &outsider])
        .await
        .fails(1, &["cannot mint", "nodemark-admin-login"]);
}

#[tokio::test]
async fn masters_that_start_at_once_agree_on_a_ca_and_keep_it() {
    let cluster = Cluster::acquire().await;
    cluster
        .kubectl(&[
            "-n",
            "nodemark",
            "delete",
            "secret,configmap",
            "nodemark-ca",
            "--ignore-not-found",
        ])
        .await;
    let (mut one, two) = tokio::join!(Master::start(&cluster, &[]), Master::start(&cluster, &[]));
    let secret = "/api/v1/namespaces/nodemark/secrets/nodemark-ca";
    let stored = cluster.get(secret).await;
    assert_eq!(stored["metadata"]["annotations"]["nodemark.io/format"], "1");
    one.restart().await;
    for master in [&one, &two] {
        master
            .admin(&["status", "--tls-server-name=localhost"])
            .await
            .ok();
    }
    one.admin(&["status", "--tls-server-name=example.com"])
        .await
        .fails(1, &["certificate"]);
    assert_eq!(cluster.get(secret).await, stored);
}

#[tokio::test]
async fn a_worker_trusts_only_its_ca_and_rereads_it() {
    let cluster = Cluster::acquire().await;
    let own = rcgen::generate_simple_self_signed(["nodemark-master".into()]).unwrap();
    let (certificate, key) = (
        cluster.file("own.crt", &own.cert.pem()),
        cluster.file("own.key", &own.signing_key.serialize_pem()),
    );
    let master = Master::start(
        &cluster,
        &[
            "--tls-cert-file",
            &certificate,
            "--tls-key-file",
            &key,
            "--tls-ca-file",
            &certificate,
        ],
    )
    .await;
    let host = Host::new(&cluster, "n0").await;

    let unrelated = rcgen::generate_simple_self_signed(["nodemark-master".into()]).unwrap();
    let ca = cluster.file("worker-ca.crt", &unrelated.cert.pem());
    let once =
        run(host
            .command(&master)
            .args(["--ca-file", &ca, "--oneshot", "--oneshot-timeout=1s"]))
        .await;
    once.fails(1, &["within 1s", "certificate"]);
    let worker = Process::start(host.command(&master).args(["--ca-file", &ca]));
    worker.until_logged("certificate").await;
    cluster.file(
        "worker-ca.crt",
        &std::fs::read_to_string(&master.ca_file).unwrap(),
    );
    master.until_reports(1).await;
}
