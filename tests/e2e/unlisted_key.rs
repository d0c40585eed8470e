//! A cluster that signs tokens with a key that its JWKS does not list.

use futures::future::join_all;
use http::Response;
use serde_json::json;
use tokio::time::Instant;
use tonic::Code;

use crate::support::{Cluster, Master, Proxy, RawWorker};

#[tokio::test]
async fn workers_log_in_at_full_speed_while_forged_tokens_get_few_reviews() {
    let cluster = Cluster::acquire().await;
    let mut keys = cluster.get("/openid/v1/jwks").await;
    keys["keys"][0]["kid"] = "another key".into();
    let proxy = Proxy::start(&cluster).await;
    proxy.state().hook = Some(Box::new(move |request| {
        let is_for_keys = request.uri.path() == "/openid/v1/jwks";
        is_for_keys.then(|| Response::new(keys.to_string().into_bytes().into()))
    }));
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.until_ready().await;
    let mut tokens = Vec::new();
    for node in (0..40).map(|index| format!("n{index}")) {
        cluster.add_node(&node).await;
        let bound = json!({"apiVersion": "v1", "kind": "Node", "name": node});
        let spec = json!({"audiences": ["nodemark"], "boundObjectRef": bound});
        tokens.push(cluster.token("nodemark-worker", spec).await);
    }
    let log_in = async |host: u8, token: &str| {
        let endpoint = (master.endpoint()).local_address(Some([127, 0, 1, host].into()));
        let worker = RawWorker::connect(endpoint.connect().await.unwrap(), "", token).await;
        worker.map_or_else(|status| status.code(), |_| Code::Ok)
    };
    assert_eq!(log_in(1, &tokens[0]).await, Code::Ok);

    // The forged token has the real key's ID and a worker's claims.
    let [(claims, _), (_, signature)] = [0, 1].map(|it| tokens[it].rsplit_once('.').unwrap());
    let forged = format!("{claims}.{signature}");
    let (audit, started) = (cluster.audit().await, Instant::now());
    let flood = join_all((0..100).map(|_| log_in(200, &forged)));
    let fleet = join_all((1..).zip(&tokens).map(|(host, token)| log_in(host, token)));
    let (flood, fleet) = tokio::join!(flood, fleet);
    assert_eq!(fleet, [Code::Ok; 40]);
    assert!(!flood.contains(&Code::Ok) && flood.contains(&Code::ResourceExhausted));
    // One address has 8 slots for 8 s each, and shares the 5 reviews a second of unknown keys.
    let allowed = 8 + 5 + 6 * (started.elapsed().as_secs() + 1);
    let reviews = audit.requests("tokenreviews").await.len() as u64;
    assert!((40..=40 + allowed).contains(&reviews), "{reviews} reviews");
}
