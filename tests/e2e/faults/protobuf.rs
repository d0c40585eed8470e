//! The little of Kubernetes' protobuf encoding that the gateway needs.

use prost::Message;

const MAGIC: &[u8] = b"k8s\0";

/// A message that is read or written only by field number. It stands for a watch event, for the
/// wrappers around an object, and for a Node.
#[derive(Message)]
struct Pair {
    #[prost(bytes = "vec", tag = 1)]
    first: Vec<u8>,
    #[prost(bytes = "vec", tag = 2)]
    second: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(string, tag = 6)]
    resource_version: String,
}

#[derive(Message)]
struct Status {
    #[prost(int32, tag = 6)]
    code: i32,
}

/// The `resourceVersion` of an encoded object.
pub fn version(object: &[u8]) -> String {
    let envelope = Pair::decode(object.strip_prefix(MAGIC).unwrap()).unwrap();
    let metadata = Pair::decode(&*envelope.second).unwrap().first;
    Metadata::decode(&*metadata).unwrap().resource_version
}

/// How many bytes at the start of `watch` are whole events. Each has its length before it.
pub fn whole_events(watch: &[u8]) -> usize {
    let mut rest = watch;
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some(next) = after.get(u32::from_be_bytes(*length) as usize..)
    {
        rest = next;
    }
    watch.len() - rest.len()
}

/// The event with which a watch fails.
pub fn error_event(code: i32) -> Vec<u8> {
    let pair = |first, second| Pair { first, second }.encode_to_vec();
    let status = [MAGIC, &pair(Vec::new(), Status { code }.encode_to_vec())].concat();
    let event = pair("ERROR".into(), pair(status, Vec::new()));
    [
        &u32::try_from(event.len()).unwrap().to_be_bytes()[..],
        &event,
    ]
    .concat()
}
