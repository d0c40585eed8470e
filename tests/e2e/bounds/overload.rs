//! The overload test. Promise: with a real cap on its memory, an overloaded master goes on serving
//! its workers.

use std::{convert::Infallible, net::Ipv4Addr, time::Duration};

use futures::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{interval, timeout},
};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};
use tower::ServiceExt;

use crate::support::{
    Cluster, Host, Master, Process, RawWorker, feature,
    v1::{self, ack},
};

/// How much memory the master may map beyond what it has when it is idle.
const HEADROOM: u64 = 128 << 20;
/// The source address of the flood. At its connection limit, the master closes connections from the
/// address that has the most.
const FLOODER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const UPLOAD: &str = "/nodemark.v1.ReportService/Upload";
const CONNECT: &str = "/nodemark.v1.ReportService/Connect";
const REFLECTION: &str = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
/// The time allowed for a refusal that should be immediate. It leaves room for a busy machine, but
/// is well short of the master's deadline for a call, so a refusal that only comes at that deadline
/// fails the test.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

type GrpcResponse = http::Response<tonic::body::Body>;

/// Starts a call whose message claims `claimed` bytes, sends `sent` of them, and stalls.
async fn start(
    channel: &Channel,
    path: &str,
    token: &str,
    claimed: u32,
    sent: usize,
) -> Option<GrpcResponse> {
    static CHUNK: [u8; 1 << 14] = [0; _];
    let prefix = Bytes::from([&[0], &claimed.to_be_bytes()[..]].concat());
    let chunks = std::iter::repeat_n(Bytes::from_static(&CHUNK), sent / CHUNK.len());
    let frames = stream::iter([prefix].into_iter().chain(chunks)).chain(stream::pending());
    let body = StreamBody::new(frames.map(|bytes| Ok::<_, Infallible>(Frame::data(bytes))));
    let mut request = http::Request::post(path).header("content-type", "application/grpc");
    if !token.is_empty() {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    let request = request.body(tonic::body::Body::new(body)).unwrap();
    channel.clone().oneshot(request).await.ok()
}

fn code(headers: &http::HeaderMap) -> Option<Code> {
    Status::from_header_map(headers).map(|status| status.code())
}

/// Like [`start`], but waits for the call's status. That is `Aborted` if the master disconnects.
async fn call(channel: &Channel, path: &str, token: &str, claimed: u32, sent: usize) -> Code {
    let end = async {
        let (head, body) = start(channel, path, token, claimed, sent)
            .await?
            .into_parts();
        match code(&head.headers) {
            None => code(body.collect().await.ok()?.trailers()?),
            refusal => refusal,
        }
    };
    end.await.unwrap_or(Code::Aborted)
}

/// Sends oversized uploads and reports, which add up to many times the memory cap.
async fn oversized_reports(master: &Master, worker: &mut RawWorker, token: &str) {
    let channel = master.channel().await;
    let none = RawWorker::attributes::<&str, &str>([]);
    // Each instance takes two bytes on the wire, and far more in memory.
    let empty_instances = [0x0a, 0].repeat(1 << 20);
    let bomb = [&[0x1a, 0x80, 0x80, 0x80, 0x01], &empty_instances[..]].concat();
    for claimed in [5 << 20, 200 << 20, u32::MAX] {
        let upload = call(&channel, UPLOAD, token, claimed, claimed as usize);
        let code = timeout(REFUSAL_TIMEOUT, upload).await.unwrap();
        assert_eq!(code, Code::OutOfRange);
    }
    let status = worker.upload(vec![bomb]).await.unwrap_err();
    assert!(status.message().contains("100000 elements"), "{status:?}");

    let huge = RawWorker::attributes([("key", "x".repeat(5 << 20))]);
    let answer = worker
        .send(worker.build_report(&none, &[("a.b", &huge)]))
        .await;
    assert!(matches!(answer, Ok(ack::Result::Refused(_))), "{answer:?}");
    let long_warning = v1::Report {
        warnings: vec!["x".repeat(1 << 20)],
        ..worker.build_report(&none, &[])
    };
    let answer = timeout(REFUSAL_TIMEOUT, worker.send(long_warning))
        .await
        .unwrap();
    assert_eq!(answer.unwrap_err().code(), Code::OutOfRange);
}

/// A master with no free slot closes a new connection if some worker has just logged in.
async fn connect_with_retries(endpoint: &Endpoint) -> Channel {
    for _ in 0..3 {
        if let Ok(channel) = endpoint.connect().await {
            return channel;
        }
    }
    endpoint.connect().await.unwrap()
}

/// Opens more connections than the master allows. Each makes an upload that would take a megabyte
/// if it were read, and two reflection calls, which need no token and never end.
async fn flood_without_tokens(master: &Master) -> Vec<(Channel, Vec<Option<GrpcResponse>>)> {
    let endpoint = master.endpoint().local_address(Some(FLOODER.into()));
    let one = async |_| {
        let channel = connect_with_retries(&endpoint).await;
        let upload = call(&channel, UPLOAD, "", 1 << 20, 1 << 16);
        let code = timeout(REFUSAL_TIMEOUT, upload).await.unwrap();
        assert_eq!(code, Code::Unauthenticated);
        let open = join_all((0..2).map(|_| start(&channel, REFLECTION, "", 4 << 10, 0))).await;
        (channel, open)
    };
    let connections = stream::iter(0..1200).map(one);
    let held: Vec<_> = connections.buffer_unordered(8).collect().await;
    let answers = held.iter().flat_map(|(_, open)| open).flatten();
    let refused = answers.filter(|it| code(it.headers()) == Some(Code::ResourceExhausted));
    // Reflection serves 4 connections from one address at a time. When the master closes one of
    // them, another gets its slot.
    assert!((2300..=2400 - 8).contains(&refused.count()));
    held
}

/// Sends the start of a TLS handshake, and returns when the master has closed the connection.
async fn stalled_handshake(master: &Master) {
    let mut stream = TcpStream::connect(&master.address).await.unwrap();
    stream.write_all(&[0x16, 3, 1, 0x3f, 0, 1]).await.unwrap();
    // The master allows 20 s for a handshake.
    let ended = timeout(REFUSAL_TIMEOUT * 2, stream.read_to_end(&mut Vec::new())).await;
    assert!(ended.is_ok(), "a stalled handshake was not closed");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_a_memory_cap_floods_and_stalls_are_refused_and_workers_are_served() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let (early, late) = (
        Host::new(&cluster, "early").await,
        Host::new(&cluster, "late").await,
    );
    let worker = early.worker(&master).await;
    let mut bad = Vec::new();
    for name in ["bad-0", "bad-1", "bad-2", "bad-3"] {
        let raw = RawWorker::new(&cluster, &master, name).await;
        bad.push((raw, cluster.worker_token(name).await));
    }
    Process::allow_many_files();
    master.process.cap_memory(HEADROOM);

    let (large, stalling) = bad.split_at_mut(2);
    let oversized = (large.iter_mut()).map(|(raw, token)| oversized_reports(&master, raw, token));
    // For each node, 16 uploads of the largest size stall before their end, and a stream stalls in
    // the middle of a message.
    let stalled = stalling.iter().map(async |(_, token)| {
        let stream = master.channel().await;
        let stream = call(&stream, CONNECT, token, 200 << 10, 1 << 16);
        let upload = async |_| call(&master.channel().await, UPLOAD, token, 4 << 20, 3 << 20).await;
        // The master reads one upload at a time, which may stall for 10 s. It disconnects those
        // that are still waiting after 20 s.
        let ends = timeout(
            REFUSAL_TIMEOUT * 2,
            join(stream, join_all((0..16).map(upload))),
        )
        .await;
        let (stream, mut codes) = ends.expect("a stalled call is ended");
        assert_eq!(stream, Code::DeadlineExceeded);
        codes.retain(|&code| code != Code::Aborted);
        codes.dedup();
        assert_eq!(codes, [Code::DeadlineExceeded]);
    });
    let overload = async {
        let flood = async {
            let held = flood_without_tokens(&master).await;
            late.oneshot(&master).await.ok();
            held
        };
        let handshakes = join_all((0..100).map(|_| stalled_handshake(&master)));
        tokio::join!(join_all(oversized), join_all(stalled), handshakes, flood)
    };
    let mut served = 0;
    let service = async {
        let mut pace = interval(Duration::from_millis(500));
        loop {
            pace.tick().await;
            let step = served.to_string();
            early.write_features(&format!("step={step}"));
            let key = feature("step");
            cluster.until_label("early", &key, Some(&step)).await;
            served += 1;
        }
    };
    tokio::select! {
        _ = overload => {}
        () = service => {}
    }

    assert!(served >= 5, "{served}");
    assert!(!worker.log().contains("trying again"), "its stream broke");
    assert!(master.process.is_running());
    let gpu = feature("pci-0302_10de.present");
    cluster.until_label("late", &gpu, Some("true")).await;
}
