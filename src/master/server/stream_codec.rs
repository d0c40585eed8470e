//! Serves the report stream with small buffers. The generated service gives each call 16 kB of them,
//! which a stream would keep for as long as its worker runs.

use std::sync::Arc;

use axum::{extract::Request, response::IntoResponse};
use tonic::{
    codec::{BufferSettings, Codec},
    server::Grpc,
};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::{MAX_MESSAGE_BYTES, report::ReportServer};
use crate::api::v1::{MasterMessage, WorkerMessage, report_service_server::ReportService};

pub const PATH: &str = "/nodemark.v1.ReportService/Connect";

/// Serves `Connect` as the generated service would, but with [`SmallBuffers`].
pub async fn connect(server: Arc<ReportServer>, request: Request) -> impl IntoResponse {
    let service = tower::service_fn(move |request| {
        let server = server.clone();
        async move { server.connect(request).await }
    });
    let mut grpc = Grpc::new(SmallBuffers).max_decoding_message_size(MAX_MESSAGE_BYTES);
    grpc.streaming(service, request).await
}

/// The prost codec, with buffers that start small.
struct SmallBuffers;

/// A buffer grows to fit its largest message.
fn buffers() -> BufferSettings {
    BufferSettings::new(128, 4 << 10)
}

impl Codec for SmallBuffers {
    type Encode = MasterMessage;
    type Decode = WorkerMessage;
    type Encoder = ProstEncoder<MasterMessage>;
    type Decoder = ProstDecoder<WorkerMessage>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(buffers())
    }
}
