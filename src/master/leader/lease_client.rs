//! An API client for the Lease, whose calls do not wait behind the master's other work.
//!
//! Every worker connects to a new leader within seconds. If the leader is short of CPU and its
//! renewals queue behind those handshakes, it loses the Lease, and the workers all move on to
//! another master that fares no better.

use std::io;

use kube::Client;
use tokio::runtime::Builder;
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;

use crate::api::client::ClusterAccess;

/// Returns a client with its own connections and its own thread, which lasts as long as the
/// process.
pub fn lease_client(access: &ClusterAccess) -> io::Result<Client> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("lease").enable_all();
    let runtime = &*Box::leak(Box::new(builder.build()?));
    // A client spawns a task on the runtime where it is created, and each connection on the runtime
    // where a request first needs it. So both must happen on the new runtime.
    let _runtime_guard = runtime.enter();
    let client = access.client();
    let namespace = client.default_namespace().to_owned();
    let send = move |request| {
        let client = client.clone();
        let call = runtime.spawn(async move { client.send(request).await });
        let call = AbortOnDropHandle::new(call);
        async move { Ok::<_, BoxError>(call.await??) }
    };
    Ok(Client::new(tower::service_fn(send), namespace))
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
        sync::mpsc,
        time::Duration,
    };

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_call_is_answered_while_every_other_thread_is_busy() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", server.local_addr().unwrap());
        std::thread::spawn(move || {
            let (stream, _) = server.accept().unwrap();
            let mut lines = BufReader::new(&stream).lines();
            while !lines.next().unwrap().unwrap().is_empty() {}
            (&stream).write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
        });
        let (release, released) = mpsc::channel();
        let busy = tokio::spawn(async move { released.recv_timeout(Duration::from_secs(30)) });

        let client = lease_client(&ClusterAccess::anonymous(url.parse().unwrap())).unwrap();
        let answer = client.request_text(http::Request::new(Vec::new())).await;
        assert_eq!(answer.unwrap(), "ok");
        let _ = release.send(());
        assert_eq!(busy.await.unwrap(), Ok(()), "the call waited for it");
    }
}
