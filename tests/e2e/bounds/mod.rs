//! Promise: every input has a limit, and a client that exceeds it harms no other client.

mod heavy_objects;
mod overload;

use std::{net::SocketAddrV4, time::Duration};

use data_encoding::BASE64URL_NOPAD;
use prost::Message;
use tokio::{io::AsyncReadExt, net::TcpStream, time::Instant};
use tonic::Code;

use crate::support::{
    Cluster, Host, Master, Process, RawWorker, feature, until,
    v1::{self, ack, worker_message},
    with_token,
};

#[tokio::test]
async fn a_report_past_the_limits_is_refused_and_the_last_good_one_stays() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write_features("good");
    let worker = host.worker(&master).await;
    master.idle().await;
    let audit = cluster.audit().await;

    host.write_features(
        &(0..1001)
            .map(|n| format!("label-{n}"))
            .collect::<Vec<_>>()
            .join("\n"),
    );
    worker.until_logged("labels; the limit is 1000").await;
    let status = master.idle().await;
    assert!(
        status["warnings"]
            .to_string()
            .contains("n0: its newest report was refused"),
        "{status}"
    );
    host.oneshot(&master)
        .await
        .fails(1, &["refused", "the limit is 1000"]);

    let mut raw = RawWorker::connect(
        master.channel().await,
        "n0",
        &cluster.worker_token("n0").await,
    )
    .await
    .unwrap();
    let none = RawWorker::attributes::<&str, &str>([]);
    let half = |name| RawWorker::attributes([(name, "x".repeat(2 << 20))]);
    let (one, two) = (half("one"), half("two"));
    let large = raw.build_report(&none, &[("a.one", &one), ("a.two", &two)]);
    let refused = |result| matches!(result, Ok(ack::Result::Refused(reason)) if reason.contains("the limit is 4194304"));
    assert!(refused(raw.send(large.clone()).await));

    // Understating sizes gains nothing, since the master measures what it is sent.
    let mut understated = large;
    for set in understated.sets.values_mut() {
        if let Some(v1::set_reading::State::Found(set)) = &mut set.state {
            set.size = 1;
        }
    }
    raw.upload(vec![none, one.clone(), two.clone()])
        .await
        .unwrap();
    assert!(refused(raw.send(understated).await));
    assert_eq!(
        raw.upload(vec![one, two, half("three")])
            .await
            .unwrap_err()
            .code(),
        Code::OutOfRange
    );
    let instances = Some(v1::Instances {
        elements: vec![v1::Attributes::default(); 100_001],
    });
    for junk in [
        v1::FeatureSet {
            instances,
            ..v1::FeatureSet::default()
        }
        .encode_to_vec(),
        b"\xff\xff".to_vec(),
    ] {
        assert_eq!(
            raw.upload(vec![junk]).await.unwrap_err().code(),
            Code::InvalidArgument
        );
    }
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    host.write_features("better");
    cluster
        .until_label("n0", &feature("better"), Some("true"))
        .await;
}

#[tokio::test]
async fn a_flooding_worker_is_rate_limited_and_delays_no_other() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--parallelism=1"]).await;
    let mut quiet = RawWorker::new(&cluster, &master, "quiet").await;
    let mut flooder = RawWorker::new(&cluster, &master, "loud").await;
    let sets = ["a", "b"].map(|value| RawWorker::attributes([("flip", value)]));
    flooder.upload(sets.to_vec()).await.unwrap();
    // Each report refers to both sets, so that the master keeps both and treats every report as a
    // change.
    let reports = [(0, 1), (1, 0)]
        .map(|(now, next)| flooder.build_report(&sets[now], &[("keep.next", &sets[next])]));

    let started = Instant::now();
    let flood = async {
        for report in reports.iter().cycle().take(100_000) {
            flooder
                .outgoing
                .send(v1::WorkerMessage {
                    kind: Some(worker_message::Kind::Report(report.clone())),
                })
                .await
                .unwrap();
        }
    };
    let read_acks = async { while flooder.incoming.message().await.unwrap().is_some() {} };
    let accepted = r#"reports_total{result="accepted"}"#;
    let others = async {
        master.until_reports(100).await;
        for step in ["1", "2", "3"] {
            quiet.report(&[("step", step)]).await;
            cluster
                .until_label("quiet", &feature("step"), Some(step))
                .await;
        }
        master.metric(accepted).await
    };
    let accepted = tokio::select! {
        accepted = others => accepted,
        () = flood => panic!("the whole flood was taken first"),
        () = read_acks => panic!("the flood's stream ended"),
    };
    // The master allows a burst of 50 reports, and then 50 a second.
    assert!(
        u128::from(accepted) <= 3 + 50 + started.elapsed().as_millis() / 20,
        "{accepted} in {:?}",
        started.elapsed()
    );
}

#[tokio::test]
async fn unauthenticated_callers_neither_flood_the_api_server_nor_block_workers() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let real = cluster.worker_token("n0").await;
    let (signed, claims) = (
        real.rsplit_once('.').unwrap().0,
        real.split('.').nth(1).unwrap(),
    );
    let unknown_key = BASE64URL_NOPAD.encode(br#"{"alg":"RS256","kid":"other"}"#);
    let forgeries = [
        format!("{signed}.AAAA"),
        format!("{unknown_key}.{claims}.AAAA"),
    ];

    Process::allow_many_files();
    let mut idle_connections = Vec::new();
    for _ in 0..1100 {
        idle_connections.push(TcpStream::connect(&master.address).await.unwrap());
    }
    let hung_up =
        tokio::time::timeout(Duration::from_secs(10), idle_connections[0].read(&mut [0])).await;
    assert_eq!(
        hung_up
            .expect("the oldest idle connection is closed")
            .unwrap(),
        0
    );

    let (audit, started, channel) = (
        cluster.audit().await,
        Instant::now(),
        master.channel().await,
    );
    let flood = async {
        for token in forgeries.iter().cycle().take(1000) {
            let code = RawWorker::connect(channel.clone(), "n0", token)
                .await
                .err()
                .unwrap()
                .code();
            // On a slow machine, the flood outlasts the time that an unauthenticated connection may
            // stay open.
            let is_disconnected = started.elapsed() > Duration::from_secs(19);
            assert!(
                is_disconnected || matches!(code, Code::Unauthenticated | Code::ResourceExhausted),
                "{code:?}"
            );
        }
    };
    let worker = async {
        until("forged tokens are being refused", async || {
            master.metric(r#"calls_refused_total{cause="busy"}"#).await > 0
        })
        .await;
        host.oneshot(&master).await
    };
    let ((), output) = tokio::join!(flood, worker);
    assert!(
        output.code == 0 && !output.stderr.contains("trying again"),
        "{output:?}"
    );
    // One review is the worker's. Unverified callers get a burst of 5, and then 5 a second.
    let reviews = audit.requests("tokenreviews").await.len();
    assert!(
        reviews as u128 <= 1 + 5 + started.elapsed().as_millis() / 200,
        "{reviews} in {:?}",
        started.elapsed()
    );
}

#[tokio::test]
async fn other_pods_tokens_neither_flood_the_api_server_nor_block_admins() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let name = format!("tenant-{}", fastrand::u32(..));
    cluster.kubectl(&["create", "serviceaccount", &name]).await;
    let mint = async |audience| cluster.kubectl(&["create", "token", &name, audience]).await;
    let (ordinary, for_us) = (
        mint("--audience=api").await,
        mint("--audience=nodemark").await,
    );
    let client = v1::admin_service_client::AdminServiceClient::new(master.channel().await);
    let code = async |token: &str| {
        let request = with_token(token.trim(), v1::GetStatusRequest {});
        client.clone().get_status(request).await.unwrap_err().code()
    };

    let (audit, started) = (cluster.audit().await, Instant::now());
    assert_eq!(code(&ordinary).await, Code::Unauthenticated);
    assert_eq!(audit.requests("tokenreviews").await, [""; 0]);
    assert_eq!(code(&for_us).await, Code::PermissionDenied);
    let codes = futures::future::join_all((0..100).map(|_| code(&for_us))).await;
    assert!(codes.contains(&Code::ResourceExhausted));
    let reviews = audit.requests("tokenreviews").await.len() as u128;
    assert!(
        reviews <= 5 + started.elapsed().as_millis() / 200,
        "{reviews}"
    );
    master.admin(&["pause"]).await.ok();
}

#[tokio::test]
async fn both_ends_of_a_stream_use_tcp_keepalive() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let _worker = host.worker(&master).await;
    let address: SocketAddrV4 = master.address.parse().unwrap();
    let number = u32::from_ne_bytes(address.ip().octets());
    let listening = format!("{number:08X}:{:04X}", address.port());
    until("both sockets have a keepalive timer", async || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let ours = sockets.lines().filter(|line| line.contains(&listening));
        let timers = ours.filter_map(|line| line.split_whitespace().nth(5)?.strip_prefix("02:"));
        // The timer is in hundredths of a second. The kernel's default would be two hours.
        let soon = timers.filter(|left| u64::from_str_radix(left, 16).unwrap() <= 4000);
        soon.count() == 2
    })
    .await;
}
