//! Connections to the API server that freeze, as when a load balancer loses them.

use std::{fs, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io,
    net::{TcpListener, TcpStream},
    time::Instant,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{assert_rule_edit_lands, kubeconfig_file, master_token, put_rule, server_address};
use crate::support::{Cluster, LEASE, Master, feature, until_within};

/// Connections are dropped after at most 28 s. The rest is for a busy machine.
const TIME_LIMIT: Duration = Duration::from_secs(40);

/// A TCP relay to the API server. The kernel goes on acknowledging what is sent on a frozen
/// connection, so TCP keepalive would not notice it.
struct Relay {
    address: String,
    /// Freezes the connections that are open now, and tracks them.
    open: Arc<Mutex<(CancellationToken, TaskTracker)>>,
}

impl Relay {
    async fn start(cluster: &Cluster) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            address: listener.local_addr().unwrap().to_string(),
            open: Arc::default(),
        };
        let (open, server) = (relay.open.clone(), server_address(cluster));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut server = TcpStream::connect(&server).await.unwrap();
                let (freeze, connections) = open.lock().clone();
                connections.spawn(async move {
                    let relayed = io::copy_bidirectional(&mut client, &mut server);
                    if freeze.run_until_cancelled(relayed).await.is_none() {
                        let _ = io::copy(&mut client, &mut io::sink()).await;
                    }
                });
            }
        });
        relay
    }

    /// Freezes the open connections, and returns them. Each ends when its client closes it.
    fn freeze(&self) -> TaskTracker {
        let (freeze, connections) = std::mem::take(&mut *self.open.lock());
        freeze.cancel();
        connections
    }
}

/// The requests of the master's account in the audit log, from byte `start` on.
fn masters_requests(cluster: &Cluster, start: usize) -> Vec<Value> {
    let log = audit_log(cluster);
    let entries =
        (log[start..].lines()).filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let user = "system:serviceaccount:nodemark:nodemark-master";
    entries
        .filter(|entry| entry["user"]["username"] == user)
        .collect()
}

fn audit_log(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.kubeconfig().with_file_name("audit.jsonl")).unwrap()
}

#[tokio::test]
async fn frozen_connections_are_dropped_and_no_watch_is_listed_again() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("n0").await;
    let (relay, log_start) = (Relay::start(&cluster).await, audit_log(&cluster).len());
    let kubeconfig = kubeconfig_file(
        &cluster,
        &json!({"server": format!("https://{}", relay.address)}),
        &json!({"token": master_token(&cluster).await}),
    );
    let leader = Master::launch(&cluster, &kubeconfig, &[]).await;
    assert_rule_edit_lands(&cluster, "before").await;
    // The standby's connections stay healthy, and most of its watches have nothing to say.
    let standby = Master::start(&cluster, &[]).await;
    leader.idle().await;
    let term = async || cluster.get(LEASE).await["spec"]["acquireTime"].take();
    let first_term = term().await;

    let (log_at_freeze, frozen_at) = (audit_log(&cluster).len(), Instant::now());
    let frozen = relay.freeze();
    assert!(frozen.len() > 1);
    put_rule(&cluster, "after").await;
    assert_eq!(leader.status().await["paused"], false);
    eprintln!("admin status answered after {:?}", frozen_at.elapsed());
    let time_left = || TIME_LIMIT.saturating_sub(frozen_at.elapsed());
    until_within(time_left(), "the edit has landed", async || {
        cluster.labels("n0").await[&feature("edit")] == "after"
    })
    .await;
    eprintln!("the edit landed after {:?}", frozen_at.elapsed());
    until_within(time_left(), "all are closed", async || frozen.is_empty()).await;
    eprintln!("the last connection closed after {:?}", frozen_at.elapsed());

    assert_eq!(term().await, first_term);
    assert_eq!(leader.metric("leader").await, 1);
    for master in [&leader, &standby] {
        assert!(!master.process.log().contains("cannot watch"));
    }
    let is_list = |entry: &&Value| entry["verb"] == "list";
    let later = masters_requests(&cluster, log_at_freeze);
    assert_eq!(later.iter().find(is_list), None);
    let all = masters_requests(&cluster, log_start);
    assert!(all.iter().any(|entry| is_list(&entry)));

    let agent = concat!("nodemark/", env!("CARGO_PKG_VERSION"));
    assert_eq!(all.iter().find(|entry| entry["userAgent"] != agent), None);
}
