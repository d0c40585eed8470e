//! Helpers that the tests share.

mod cluster;
mod forward_proxy;
mod grpc;
mod host;
mod master;
mod objects;
mod process;
mod proxy;

use std::time::Duration;

pub use cluster::Cluster;
pub use forward_proxy::ForwardProxy;
pub use grpc::{RawWorker, v1, with_token};
pub use host::Host;
pub use master::{LEASE, Master, STATE, http_get};
pub use objects::{NODE_NAME_LABEL, Object, cases, yaml};
pub use process::{Output, Process, nodemark, run};
pub use proxy::Proxy;
use tokio::time::{Instant, sleep};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// The key of label `name` in the namespace of built-in labels.
pub fn feature(name: &str) -> String {
    format!("feature.node.kubernetes.io/{name}")
}

/// Polls until `check` holds.
pub async fn until(what: &str, check: impl AsyncFnMut() -> bool) {
    until_within(WAIT_TIMEOUT, what, check).await;
}

/// Polls until `read` returns `expected`. On a timeout it shows both values.
pub async fn until_equal<T: PartialEq + std::fmt::Debug>(
    what: &str,
    expected: &T,
    mut read: impl AsyncFnMut() -> T,
) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    until_within(WAIT_TIMEOUT * 2, what, async || {
        let found = read().await;
        if Instant::now() > deadline {
            assert_eq!(&found, expected, "{what}");
        }
        found == *expected
    })
    .await;
}

pub async fn until_within(timeout: Duration, what: &str, mut check: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + timeout;
    while !check().await {
        assert!(
            Instant::now() < deadline,
            "timed out after {timeout:?} waiting until {what}"
        );
        sleep(Duration::from_millis(20)).await;
    }
}
