//! A busy API server: reads are retried as it asks, and only a loaded master takes the Lease.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use http::{Method, Response};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::support::{Cluster, LEASE, Master, Object, Proxy, feature, nodemark, run, until};

const RULES: &str = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeaturerules";

/// When each request arrived, by `METHOD URI`.
type Arrivals = Arc<Mutex<HashMap<String, Vec<Instant>>>>;

fn too_many_requests(seconds: u32) -> Response<Body> {
    let response = Response::builder().status(429);
    let body = b"Too many requests, please try again later.".to_vec();
    (response.header("retry-after", seconds).body(body.into())).unwrap()
}

/// Makes the proxy refuse the first try of each request that `is_throttled`, and end each watch
/// after a second.
fn refuse_first_tries(proxy: &Proxy, is_throttled: fn(&Method, &str) -> bool) -> Arrivals {
    let arrivals = Arrivals::default();
    let seen = arrivals.clone();
    proxy.state().hook = Some(Box::new(move |request| {
        let (uri, mut seen) = (request.uri.to_string(), seen.lock());
        let times = seen.entry(format!("{} {uri}", request.method)).or_default();
        times.push(Instant::now());
        request.uri = (uri.replace("timeoutSeconds=60", "timeoutSeconds=1").parse()).unwrap();
        (times.len() == 1 && is_throttled(&request.method, &uri)).then(|| too_many_requests(1))
    }));
    arrivals
}

/// For each page of the collection at `path`, the times at which it was asked for.
fn pages(arrivals: &Arrivals, path: &str) -> Vec<Vec<Instant>> {
    let mut all = arrivals.lock().clone();
    all.retain(|it, _| it.starts_with(&format!("GET {path}?")) && it.contains("limit="));
    all.into_values().collect()
}

fn assert_each_retried_once_after_a_second(pages: &[Vec<Instant>], count: usize) {
    assert_eq!(pages.len(), count, "{pages:?}");
    for tries in pages {
        assert_eq!(tries.len(), 2, "{pages:?}");
        assert!(tries[1] - tries[0] >= Duration::from_secs(1), "{pages:?}");
    }
}

#[tokio::test]
async fn a_throttled_master_starts_lists_each_page_once_and_resumes_its_watches() {
    const FEATURES: &str = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeatures";
    let cluster = Cluster::acquire().await;
    // The master will have to write a CA.
    let ca = "/api/v1/namespaces/nodemark/secrets/nodemark-ca";
    cluster.request("DELETE", ca, &Value::Null).await;
    cluster.add_node("n0").await;
    let objects = (0..101).map(|index| {
        let labels = format!("labels: {{a.io/{index}: x}}");
        Object::features("default", &format!("f{index}"), "n0", &labels)
    });
    let create = async |object: Object| {
        (cluster.send("POST", &object.collection(), object.0.clone())).await;
    };
    stream::iter(objects).for_each_concurrent(8, create).await;

    let proxy = Proxy::start(&cluster).await;
    // Each apply of the CA has a URI of its own. Failing to read the Lease would cause a new list.
    let is_throttled = |method: &Method, uri: &str| match *method {
        Method::GET => !uri.contains("/leases/"),
        Method::PATCH => uri.contains("/configmaps/nodemark-ca"),
        _ => true,
    };
    let arrivals = refuse_first_tries(&proxy, is_throttled);
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.until_ready().await;
    assert_eq!(master.idle().await["warnings"], json!([]));
    assert_eq!(cluster.labels("n0").await.len(), 1 + 101);

    // Each edit moves the watch to a new `resourceVersion`, from which its first try is refused.
    let watches = || {
        let all = arrivals.lock();
        let is_watch = |it: &&String| it.contains(RULES) && it.contains("watch=true");
        all.keys().filter(is_watch).count()
    };
    for value in ["a", "b"] {
        let (before, rules) = (watches(), format!("[{{name: r, labels: {{r: {value}}}}}]"));
        cluster.put(&Object::rules("r", &rules)).await;
        cluster.until_label("n0", &feature("r"), Some(value)).await;
        until("the watch is refused", async || watches() > before).await;
    }
    for (path, count) in [("/api/v1/nodes", 1), (RULES, 1), (FEATURES, 2)] {
        assert_each_retried_once_after_a_second(&pages(&arrivals, path), count);
    }

    drop(master);
    let collection = FEATURES.replace("/nodef", "/namespaces/default/nodef");
    cluster.send("DELETE", &collection, Value::Null).await;
}

#[tokio::test]
async fn a_master_that_cannot_load_leaves_the_lease_to_one_that_can() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let polls = Arc::new(Mutex::new(0));
    let counted = polls.clone();
    proxy.state().hook = Some(Box::new(move |request| {
        *counted.lock() += u32::from(request.uri.path() == LEASE);
        (request.uri.path() == "/api/v1/nodes").then(|| too_many_requests(0))
    }));
    let throttled = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    // That is longer than a master would wait whose lists are forbidden.
    until("it has read the Lease 9 times", async || *polls.lock() >= 9).await;
    assert_eq!(cluster.request("GET", LEASE, &Value::Null).await.0, 404);

    let other = Master::start(&cluster, &[]).await;
    assert_eq!(other.metric("leader").await, 1);
    // While it loads, it sends admins on to the leader.
    assert_eq!(throttled.idle().await["ready"], true);
    assert_eq!(throttled.http("/readyz").await.0, 503);

    other.process.terminate();
    proxy.state().hook = None;
    throttled.until_metric("leader", 1).await;
}

#[tokio::test]
async fn prune_retries_its_reads() {
    let cluster = Cluster::acquire().await;
    let annotations = json!({"nfd.node.kubernetes.io/feature-labels": "a.io/b"});
    let metadata = json!({"name": "n0", "labels": {"a.io/b": "x"}, "annotations": annotations});
    (cluster.send("POST", "/api/v1/nodes", json!({"metadata": metadata}))).await;
    let proxy = Proxy::start(&cluster).await;
    let arrivals = refuse_first_tries(&proxy, |method, _| method == Method::GET);
    let prune = ["prune", "--kubeconfig", &proxy.kubeconfig];
    run(&mut nodemark(&prune)).await.ok();
    assert!(cluster.labels("n0").await.is_empty());
    assert_each_retried_once_after_a_second(&pages(&arrivals, "/api/v1/nodes"), 1);
}
