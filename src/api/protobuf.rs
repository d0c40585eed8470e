//! Kubernetes' protobuf encoding, which `kube` lacks: the envelope of an object, lists, watch events and
//! errors. For a large object it costs the API server and its client far less than JSON.
//!
//! The messages here have only the fields that nodemark reads. Their numbers are those in
//! `k8s.io/apimachinery`'s `generated.proto` files.

use futures::{Stream, StreamExt, TryStreamExt};
use http::{HeaderValue, Request, header::ACCEPT};
use http_body_util::BodyExt;
use jiff::Timestamp;
use kube::{
    Client, Resource,
    api::{ObjectList, WatchEvent},
    client::Body,
    core::{
        ListMeta, Status, TypeMeta,
        response::StatusDetails,
        watch::{Bookmark, BookmarkMeta},
    },
};
use prost::{Message, bytes::Bytes};
use tokio_util::{
    codec::{FramedRead, LengthDelimitedCodec},
    io::StreamReader,
};

const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
/// What every encoded object starts with.
const MAGIC: &[u8] = b"k8s\0";
/// Far above the largest object that etcd stores.
const MAX_EVENT_BYTES: usize = 64 << 20;

/// An object that is decoded from the message `Raw`.
pub trait ProtobufObject: Resource + Clone + From<Self::Raw> {
    type Raw: Message + Default;
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the answer is not {MEDIA_TYPE}; does a proxy drop the Accept header?")]
    NotProtobuf,
    #[error("the answer cannot be decoded: {0}")]
    Malformed(#[from] prost::DecodeError),
    #[error("the watch has sent an event of an unknown type")]
    UnknownEvent,
}

impl From<DecodeError> for kube::Error {
    fn from(error: DecodeError) -> Self {
        Self::Service(error.into())
    }
}

/// `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    raw: Bytes,
}

#[derive(Message)]
struct RawList {
    #[prost(message, required, tag = 1)]
    metadata: RawListMeta,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    items: Vec<Bytes>,
}

#[derive(Message)]
struct RawListMeta {
    #[prost(string, optional, tag = 2)]
    resource_version: Option<String>,
    #[prost(string, optional, tag = 3)]
    continue_token: Option<String>,
}

#[derive(Message)]
struct RawEvent {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(message, required, tag = 2)]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = 1)]
    raw: Bytes,
}

#[derive(Message)]
struct RawStatus {
    #[prost(bytes = "bytes", tag = 3)]
    message: Bytes,
    #[prost(bytes = "bytes", tag = 4)]
    reason: Bytes,
    #[prost(message, required, tag = 5)]
    details: RawDetails,
    #[prost(int32, tag = 6)]
    code: i32,
}

#[derive(Message)]
struct RawDetails {
    #[prost(bytes = "bytes", tag = 1)]
    name: Bytes,
}

/// `meta.v1.Time`. It is empty if the time is not set.
#[derive(Clone, Copy, Message)]
pub struct Time {
    #[prost(int64, optional, tag = 1)]
    pub seconds: Option<i64>,
}

impl Time {
    pub fn timestamp(self) -> Option<Timestamp> {
        Timestamp::from_second(self.seconds?).ok()
    }
}

/// The text of a `string` field. The API server stores any bytes in most of those, and replaces what is
/// not UTF-8 only when it answers in JSON.
pub fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).into_owned()
}

/// Makes `request` ask for its answer in protobuf.
pub fn accepting<B>(mut request: Request<B>) -> Request<B> {
    (request.headers_mut()).insert(ACCEPT, HeaderValue::from_static(MEDIA_TYPE));
    request
}

pub fn decode<K: ProtobufObject>(body: &Bytes) -> Result<K, DecodeError> {
    unwrap::<K::Raw>(body).map(K::from)
}

/// The encoding of an object, as the API server gives it.
#[cfg(test)]
pub fn encode(object: &impl Message) -> Vec<u8> {
    let raw = object.encode_to_vec().into();
    [MAGIC, &Envelope { raw }.encode_to_vec()].concat()
}

fn unwrap<M: Message + Default>(body: &Bytes) -> Result<M, DecodeError> {
    let envelope = body.strip_prefix(MAGIC).ok_or(DecodeError::NotProtobuf)?;
    Ok(M::decode(Envelope::decode(body.slice_ref(envelope))?.raw)?)
}

/// Decodes the body of a refusal. Not every part of an API server heeds the Accept header.
pub fn status(body: &Bytes) -> Option<Status> {
    let Ok(raw) = unwrap::<RawStatus>(body) else {
        return serde_json::from_slice(body).ok();
    };
    let status = Status::failure(&text(&raw.message), &text(&raw.reason));
    let details = StatusDetails {
        name: text(&raw.details.name),
        group: String::new(),
        kind: String::new(),
        uid: String::new(),
        causes: Vec::new(),
        retry_after_seconds: 0,
    };
    Some((status.with_code(raw.code.try_into().ok()?)).with_details(details))
}

/// Sends a request for one page of a list.
pub async fn list<K: ProtobufObject>(
    client: &Client,
    request: Request<Vec<u8>>,
) -> kube::Result<ObjectList<K>> {
    let body = get(client, request).await?.collect_bytes().await?;
    let RawList { metadata, items } = unwrap(&body)?;
    let items = (items.into_iter()).map(|item| K::Raw::decode(item).map(K::from));
    Ok(ObjectList {
        types: TypeMeta::default(),
        metadata: ListMeta {
            resource_version: metadata.resource_version,
            continue_: metadata.continue_token,
            ..ListMeta::default()
        },
        items: items.collect::<Result<_, _>>().map_err(DecodeError::from)?,
    })
}

/// Sends a request for a watch. As in `kube`, a broken connection gives [`kube::Error::ReadEvents`].
pub async fn watch<K: ProtobufObject>(
    client: &Client,
    request: Request<Vec<u8>>,
) -> kube::Result<impl Stream<Item = kube::Result<WatchEvent<K>>> + use<K>> {
    let chunks = get(client, request).await?.into_data_stream();
    let codec = LengthDelimitedCodec::builder()
        .max_frame_length(MAX_EVENT_BYTES)
        .new_codec();
    let bytes = StreamReader::new(chunks.map_err(std::io::Error::other));
    Ok(FramedRead::new(bytes, codec).map(|frame| {
        let frame = frame.map_err(kube::Error::ReadEvents)?;
        Ok(decode_event(frame.freeze())?)
    }))
}

pub fn decode_event<K: ProtobufObject>(frame: Bytes) -> Result<WatchEvent<K>, DecodeError> {
    let RawEvent { kind, object } = RawEvent::decode(frame)?;
    Ok(match kind.as_str() {
        "ADDED" => WatchEvent::Added(decode(&object.raw)?),
        "MODIFIED" => WatchEvent::Modified(decode(&object.raw)?),
        "DELETED" => WatchEvent::Deleted(decode(&object.raw)?),
        "BOOKMARK" => {
            let version = decode::<K>(&object.raw)?.meta().resource_version.clone();
            WatchEvent::Bookmark(Bookmark {
                types: TypeMeta::default(),
                metadata: BookmarkMeta {
                    resource_version: version.unwrap_or_default(),
                    annotations: [].into(),
                },
            })
        }
        "ERROR" => WatchEvent::Error(status(&object.raw).ok_or(DecodeError::NotProtobuf)?.boxed()),
        _ => return Err(DecodeError::UnknownEvent),
    })
}

async fn get(client: &Client, request: Request<Vec<u8>>) -> kube::Result<Body> {
    let (head, body) = (client.send(accepting(request).map(Body::from)).await?).into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let body = body.collect_bytes().await?;
    let status = status(&body).unwrap_or_else(|| Status::failure(&text(&body), ""));
    Err(kube::Error::Api(
        status.with_code(head.status.as_u16()).boxed(),
    ))
}
