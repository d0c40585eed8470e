//! A way to the API server that does not wait behind the master's other work.
//!
//! A new leader greets every worker within seconds. If it is short of CPU and its renewals queue
//! behind that, it loses the Lease, and sends them all on to a master that fares no better.

use std::io;

use kube::{Client, Config};
use tokio::runtime::Builder;
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;

/// A client with its own connections and its own thread, which lasts as long as the process.
pub fn lease_client(config: Config) -> io::Result<Client> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("lease").enable_all();
    let runtime = &*Box::leak(Box::new(builder.build()?));
    // A client starts a task where it is made, and a connection where it is first needed.
    let _there = runtime.enter();
    let namespace = config.default_namespace.clone();
    let client = Client::try_from(config).map_err(io::Error::other)?;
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

        let client = lease_client(Config::new(url.parse().unwrap())).unwrap();
        let answer = client.request_text(http::Request::new(Vec::new())).await;
        assert_eq!(answer.unwrap(), "ok");
        let _ = release.send(());
        assert_eq!(busy.await.unwrap(), Ok(()), "the call waited for it");
    }
}
