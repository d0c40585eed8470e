//! A hash of the node's pods, with which a scheduler checks that the zones' figures include the
//! pods that it has placed.

use xxhash_rust::xxh64::{Xxh64, xxh64};

use crate::worker::kubelet::api::PodResources;

/// The format is the schedulers' own. There is none for a node without pods.
pub fn fingerprint(pods: &[PodResources]) -> Option<String> {
    let hash = |pod: &PodResources| xxh64(pod.name.as_bytes(), xxh64(pod.namespace.as_bytes(), 0));
    let mut hashes: Vec<_> = pods.iter().map(hash).collect();
    hashes.sort_unstable();
    let mut all = Xxh64::new(0);
    for hash in hashes {
        all.update(&hash.to_le_bytes());
    }
    (!pods.is_empty()).then(|| format!("pfp0v001{:016x}", all.digest()))
}
