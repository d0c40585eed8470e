//! Watches the Nodes in etcd itself. An API server that restarts forgets what came before, so a
//! watch through it would have holes just where the faults are.

use std::{collections::BTreeMap, fs::File, os::fd::AsRawFd, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use prost::Message;
use tonic::{Request, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

use super::{
    checker::{Checker, Version},
    oracle::{BOOT_ID, Items},
};

const NODES: &str = "/registry/minions/";
/// The first key after all those.
const PAST_NODES: &str = "/registry/minions0";

/// Shows `checker` every version since the cluster in `folder` began.
pub async fn watch(folder: File, checker: Arc<Mutex<Checker>>) {
    // A socket's path may not pass 108 bytes, as that of the folder might.
    let socket = format!("unix:///proc/self/fd/{}/etcd-client:0", folder.as_raw_fd());
    let mut next = 1;
    loop {
        let _ = follow(&socket, &mut next, &checker).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Returns when etcd is away.
async fn follow(socket: &str, next: &mut i64, checker: &Mutex<Checker>) -> anyhow::Result<()> {
    let channel = Endpoint::from_shared(socket.to_owned())?.connect().await?;
    let mut etcd = Grpc::new(channel).max_decoding_message_size(usize::MAX);
    let create = Some(Create {
        key: NODES.into(),
        range_end: PAST_NODES.into(),
        start_revision: *next,
    });
    let requests = stream::iter([WatchRequest { create }]).chain(stream::pending());
    let (path, codec) = (
        "/etcdserverpb.Watch/Watch".parse()?,
        ProstCodec::<_, WatchResponse>::default(),
    );
    etcd.ready().await?;
    let responses = etcd.streaming(Request::new(requests), path, codec).await?;
    let mut responses = responses.into_inner();
    while let Some(response) = responses.message().await? {
        // If etcd has compacted what is asked for, the checker finds the gap.
        if response.compact_revision > 0 {
            *next = response.compact_revision;
            break;
        }
        for stored in response.events.into_iter().filter_map(|event| event.stored) {
            *next = stored.mod_revision + 1;
            checker.lock().see(Version {
                name: stored.key.replace(NODES, ""),
                revision: stored.mod_revision,
                number: stored.version,
                items: flatten(&stored.value),
            });
        }
    }
    Ok(())
}

/// The value of a deletion is empty.
fn flatten(value: &[u8]) -> Items {
    let envelope = Envelope::decode(value.strip_prefix(b"k8s\0").unwrap_or(value)).unwrap();
    let node = envelope.node.unwrap_or_default();
    let (metadata, spec, status) = (
        node.metadata.unwrap_or_default(),
        node.spec.unwrap_or_default(),
        node.status.unwrap_or_default(),
    );
    let mut items = Items::new();
    let mut put = |kind: &str, key: &str, value| items.insert(format!("{kind} {key}"), value);
    for (kind, map) in [
        ("label", metadata.labels),
        ("annotation", metadata.annotations),
    ] {
        for (key, value) in map {
            put(kind, &key, value);
        }
    }
    for (kind, map) in [
        ("capacity", status.capacity),
        ("allocatable", status.allocatable),
    ] {
        for (key, quantity) in map {
            put(kind, &key, quantity.text);
        }
    }
    for taint in spec.taints {
        let added = taint.time_added.map(|time| format!(" at {}", time.seconds));
        let value = taint.value + &added.unwrap_or_default();
        put("taint", &format!("{}:{}", taint.key, taint.effect), value);
    }
    for condition in status.conditions {
        put("condition", &condition.kind, condition.message);
    }
    let boot_id = status
        .node_info
        .map(|it| it.boot_id)
        .filter(|id| !id.is_empty());
    items.extend(boot_id.map(|id| (BOOT_ID.into(), id)));
    items
}

/// Declares protobuf messages by the fields that are read here.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($wire:tt)*),)* })*) => {
        $(#[derive(PartialEq, Message)] struct $name { $(#[prost($($wire)*)] $field: $type,)* })*
    };
}

// From etcd's rpc.proto and kv.proto, and from Kubernetes' generated.proto files.
messages! {
    WatchRequest { create: Option<Create> = (message, tag = 1), }
    Create {
        key: String = (string, tag = 1),
        range_end: String = (string, tag = 2),
        start_revision: i64 = (int64, tag = 3),
    }
    WatchResponse {
        compact_revision: i64 = (int64, tag = 5),
        events: Vec<Event> = (message, repeated, tag = 11),
    }
    Event { stored: Option<Stored> = (message, tag = 2), }
    Stored {
        key: String = (string, tag = 1),
        mod_revision: i64 = (int64, tag = 3),
        version: i64 = (int64, tag = 4),
        value: Vec<u8> = (bytes = "vec", tag = 5),
    }

    Envelope { node: Option<Node> = (message, tag = 2), }
    Node {
        metadata: Option<Metadata> = (message, tag = 1),
        spec: Option<Spec> = (message, tag = 2),
        status: Option<Status> = (message, tag = 3),
    }
    Metadata {
        labels: BTreeMap<String, String> = (btree_map = "string, string", tag = 11),
        annotations: BTreeMap<String, String> = (btree_map = "string, string", tag = 12),
    }
    Spec { taints: Vec<Taint> = (message, repeated, tag = 5), }
    Taint {
        key: String = (string, tag = 1),
        value: String = (string, tag = 2),
        effect: String = (string, tag = 3),
        time_added: Option<Time> = (message, tag = 4),
    }
    Time { seconds: i64 = (int64, tag = 1), }
    Status {
        capacity: BTreeMap<String, Quantity> = (btree_map = "string, message", tag = 1),
        allocatable: BTreeMap<String, Quantity> = (btree_map = "string, message", tag = 2),
        conditions: Vec<Condition> = (message, repeated, tag = 4),
        node_info: Option<NodeInfo> = (message, tag = 7),
    }
    NodeInfo { boot_id: String = (string, tag = 3), }
    Quantity { text: String = (string, tag = 1), }
    Condition {
        kind: String = (string, tag = 1),
        message: String = (string, tag = 6),
    }
}
