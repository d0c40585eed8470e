use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Request, Response};
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::master::cache::{
    quota::Unlimited,
    watch::{TolerateListError, Watches},
};

/// Follows Pods for 40 s of paused time. `answer` gets each request as `list [TOKEN]`, `check` or
/// `watch VERSION`, with the seconds that have passed. It returns `None` to never answer. Returns
/// the requests without immediate repeats, and the errors that are left.
async fn follow(
    mut answer: impl FnMut(&str, u64) -> Option<(u16, Value)> + Send + 'static,
) -> (Vec<String>, Vec<String>) {
    let (requests, started) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let seen = requests.clone();
    let serve = move |request: Request<Body>| {
        let query = request.uri().query().unwrap();
        let value = |key| query.split('&').find_map(|pair| pair.strip_prefix(key));
        let request = match (value("resourceVersion="), value("continue=")) {
            (Some(version), _) => format!("watch {version}"),
            (None, Some(token)) => format!("list {token}"),
            (None, None) if value("limit=") == Some("1") => "check".into(),
            (None, None) => "list".into(),
        };
        let answer = answer(&request, started.elapsed().as_secs());
        seen.lock().push(request);
        async move {
            let Some((status, body)) = answer else {
                return std::future::pending().await;
            };
            let body = Body::from(format!("{body}\n").into_bytes());
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
        }
    };
    let (client, watches) = (
        Client::new(tower::service_fn(serve), "a"),
        Watches::default(),
    );
    let following = super::follow(
        &watches,
        client,
        TolerateListError::Never,
        |_: Pod| (),
        Unlimited,
        |_| (),
    );
    assert!(timeout(Duration::from_secs(40), following).await.is_err());
    let mut requests = requests.lock().clone();
    requests.dedup();
    (requests, watches.errors())
}

fn page(version: &str, next: &str) -> (u16, Value) {
    let metadata = json!({"resourceVersion": version, "continue": next});
    (200, json!({"metadata": metadata, "items": []}))
}

fn failure(code: u16) -> (u16, Value) {
    let status = json!({"status": "Failure", "code": code, "message": "injected"});
    (code, status)
}

fn event(kind: &str, object: &Value) -> (u16, Value) {
    (200, json!({"type": kind, "object": object}))
}

fn bookmark(version: &str) -> (u16, Value) {
    let metadata = json!({"resourceVersion": version});
    let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
    event("BOOKMARK", &object)
}

/// Gives these answers in turn, and then none.
fn script<const N: usize>(
    answers: [(u16, Value); N],
) -> impl FnMut(&str, u64) -> Option<(u16, Value)> {
    let mut answers = answers.into_iter();
    move |_, _| answers.next()
}

#[tokio::test(start_paused = true)]
async fn a_list_starts_over_only_if_its_continue_token_has_expired() {
    let answers = [
        page("5", "b"),
        failure(504),
        failure(429),
        page("5", "c"),
        failure(410),
        page("6", ""),
    ];
    let (requests, errors) = follow(script(answers)).await;
    assert_eq!(requests, ["list", "list b", "list c", "list", "watch 6"]);
    assert_eq!(errors, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_from_its_last_event_and_that_clears_its_error() {
    let pod = json!({"metadata": {"name": "a", "resourceVersion": "7"}});
    let answers = [
        page("5", ""),
        failure(503),
        event("ADDED", &pod),
        event("ERROR", &failure(429).1),
        bookmark("9"),
    ];
    let (requests, errors) = follow(script(answers)).await;
    assert_eq!(requests, ["list", "watch 5", "watch 7", "watch 9"]);
    assert_eq!(errors, [""; 0]);

    let (_, errors) = follow(script([page("5", ""), failure(503)])).await;
    assert_eq!(errors, ["cannot watch pods: injected"]);
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_cannot_resume_is_followed_by_a_list() {
    let in_watch = |code| event("ERROR", &failure(code).1);
    for end in [in_watch(410), in_watch(500), failure(410), failure(404)] {
        let (requests, _) = follow(script([page("5", ""), end, page("8", "")])).await;
        assert_eq!(requests, ["list", "watch 5", "list", "watch 8"]);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_long_outage_there_is_a_new_list_only_if_etcd_has_gone_back() {
    for (newest, after) in [("6", &["watch 5"][..]), ("3", &["list", "watch 3"])] {
        let (requests, _) = follow(move |request, seconds| match (request, seconds) {
            ("list", 0) => Some(page("5", "")),
            (_, ..20) => Some(failure(502)),
            ("list" | "check", _) => Some(page(newest, "")),
            _ => None,
        })
        .await;
        assert_eq!(requests, [&["list", "watch 5", "check"], after].concat());
    }
}
