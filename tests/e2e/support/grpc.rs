//! Speaks the gRPC protocol directly, so that a test can send what the real worker never would.

use std::collections::BTreeMap;

use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{
    Request, Status, Streaming,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

use self::v1::{ack, master_message, report_service_client::ReportServiceClient, worker_message};
use super::{Cluster, Master};

#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    dead_code,
    reason = "generated"
)]
pub mod v1 {
    tonic::include_proto!("nodemark.v1");
}

/// Wraps `message` in a request with a bearer token. An empty token sends no header.
pub fn with_token<T>(token: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    if !token.is_empty() {
        request
            .metadata_mut()
            .insert("authorization", format!("Bearer {token}").parse().unwrap());
    }
    request
}

impl Master {
    pub async fn channel(&self) -> Channel {
        self.endpoint().connect().await.unwrap()
    }

    pub fn endpoint(&self) -> Endpoint {
        let ca = Certificate::from_pem(std::fs::read(&self.ca_file).unwrap());
        let tls = ClientTlsConfig::new()
            .ca_certificate(ca)
            .domain_name("nodemark-master.nodemark.svc");
        let endpoint = Channel::from_shared(format!("https://{}", self.address)).unwrap();
        endpoint.tls_config(tls).unwrap()
    }
}

/// A worker's stream to the master, on which the test chooses every message.
pub struct RawWorker {
    node: String,
    token: String,
    client: ReportServiceClient<Channel>,
    pub outgoing: mpsc::Sender<v1::WorkerMessage>,
    pub incoming: Streaming<v1::MasterMessage>,
}

impl RawWorker {
    /// Creates the Node, and opens a stream for it.
    pub async fn new(cluster: &Cluster, master: &Master, node: &str) -> Self {
        cluster.add_node(node).await;
        Self::connect(
            master.channel().await,
            node,
            &cluster.worker_token(node).await,
        )
        .await
        .unwrap()
    }

    pub async fn connect(channel: Channel, node: &str, token: &str) -> Result<Self, Status> {
        let mut client = ReportServiceClient::new(channel);
        let (outgoing, queued) = mpsc::channel(16);
        let incoming = client
            .connect(with_token(token, ReceiverStream::new(queued)))
            .await?
            .into_inner();
        Ok(Self {
            node: node.into(),
            token: token.into(),
            client,
            outgoing,
            incoming,
        })
    }

    /// Encodes a feature set that has these attributes.
    pub fn attributes<K: ToString, V: ToString>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Vec<u8> {
        let elements = pairs
            .into_iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect();
        v1::FeatureSet {
            attributes: Some(v1::Attributes { elements }),
            ..v1::FeatureSet::default()
        }
        .encode_to_vec()
    }

    /// Builds a report that refers to these encoded sets by digest. It uploads and sends nothing.
    pub fn build_report(&self, labels: &[u8], sets: &[(&str, &[u8])]) -> v1::Report {
        let set_ref = |set: &[u8]| v1::SetRef {
            digest: ring::digest::digest(&ring::digest::SHA256, set)
                .as_ref()
                .into(),
            size: set.len() as u64,
        };
        let found = |set| v1::SetReading {
            state: Some(v1::set_reading::State::Found(set_ref(set))),
        };
        let sets: BTreeMap<_, _> = sets
            .iter()
            .map(|&(name, set)| (name.into(), found(set)))
            .collect();
        v1::Report {
            node_name: self.node.clone(),
            labels: Some(set_ref(labels)),
            sets,
            ..v1::Report::default()
        }
    }

    pub async fn upload(&mut self, sets: Vec<Vec<u8>>) -> Result<(), Status> {
        self.client
            .upload(with_token(&self.token, v1::UploadRequest { sets }))
            .await
            .map(drop)
    }

    pub async fn send(&mut self, report: v1::Report) -> Result<ack::Result, Status> {
        let _ = self
            .outgoing
            .send(v1::WorkerMessage {
                kind: Some(worker_message::Kind::Report(report)),
            })
            .await;
        Ok(self.next_ack().await?.result.unwrap())
    }

    /// Reports healthy GPUs with these UUIDs, each of which is offered once as `nvidia.com/gpu`.
    pub async fn list_gpus(&self, uuids: &[&str]) {
        let gpu = |(index, &uuid): (u32, &&str)| v1::GpuState {
            uuid: uuid.into(),
            index,
            model: "A100".into(),
            ..v1::GpuState::default()
        };
        self.send_unanswered(worker_message::Kind::Gpus(v1::GpuList {
            gpus: (0..).zip(uuids).map(gpu).collect(),
            resources: [("nvidia.com/gpu".into(), uuids.len().try_into().unwrap())].into(),
            ..v1::GpuList::default()
        }))
        .await;
    }

    /// Sends a message of a kind that the master does not acknowledge.
    pub async fn send_unanswered(&self, kind: worker_message::Kind) {
        let kind = Some(kind);
        (self.outgoing.send(v1::WorkerMessage { kind }).await).unwrap();
    }

    /// Opens a new stream, as after a restart of the master.
    pub async fn reconnect(&mut self, channel: Channel) {
        *self = (Self::connect(channel, &self.node, &self.token).await).unwrap();
    }

    /// Waits for the next acknowledgement. The error is the status with which the stream ended.
    pub async fn next_ack(&mut self) -> Result<v1::Ack, Status> {
        loop {
            let message = self.incoming.message().await?.unwrap();
            if let Some(master_message::Kind::Ack(ack)) = message.kind {
                return Ok(ack);
            }
        }
    }

    /// Uploads the labels and reports them.
    pub async fn try_report(&mut self, labels: &[(&str, &str)]) -> Result<ack::Result, Status> {
        let labels = Self::attributes(labels.iter().copied());
        let report = self.build_report(&labels, &[]);
        self.upload(vec![labels]).await?;
        self.send(report).await
    }

    /// Like [`Self::try_report`], but asserts that the report is accepted.
    pub async fn report(&mut self, labels: &[(&str, &str)]) {
        assert_eq!(
            self.try_report(labels).await.unwrap(),
            ack::Result::Accepted(v1::Accepted {})
        );
    }
}
