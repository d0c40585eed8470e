//! One stream to the master.

use std::{convert::Infallible, os::unix::fs::MetadataExt, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{Interval, MissedTickBehavior, interval, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming, transport::Channel};
use tracing::debug;

use super::{MasterFlags, ReportError, outgoing::OutgoingReport};
use crate::{
    api::{
        dial::{self, Address, DialError, Token},
        v1::{
            self, ack, master_message, report_service_client::ReportServiceClient,
            worker_message::Kind,
        },
    },
    text,
};

/// The deadline for opening the stream, and for each report. It is longer than the master's own, so
/// that the master's error, which gives the cause, arrives first.
const DEADLINE: Duration = Duration::from_mins(1);
/// How often the token file is looked at. The kubelet renews a token minutes before it ends, so
/// this is not worth one of the node's few inotify instances.
const TOKEN_INTERVAL: Duration = Duration::from_secs(2);
/// A second upload is needed only if the master dropped a set in between.
const MAX_UPLOADS: usize = 4;

pub enum Delivery {
    Accepted,
    Refused(String),
}

pub struct ReportStream {
    pub master: Address,
    client: ReportServiceClient<Channel>,
    token: Token,
    token_checks: Interval,
    /// The token file's stamp when it was last read.
    token_stamp: Option<FileStamp>,
    outgoing: mpsc::Sender<v1::WorkerMessage>,
    incoming: Streaming<v1::MasterMessage>,
    sequence: u64,
    settings: watch::Sender<Option<v1::NodeSettings>>,
}

impl ReportStream {
    /// Opens a stream to the leader. Every try starts at the configured address and follows at most
    /// one redirect, so masters that name each other, or one that is gone, cannot trap it.
    pub async fn open(
        flags: &MasterFlags,
        metadata: &[(&'static str, &str)],
        settings: watch::Sender<Option<v1::NodeSettings>>,
    ) -> Result<Self, ReportError> {
        let first = Self::open_at(&flags.master, flags, metadata, settings.clone()).await;
        if let Err(ReportError::Status(refusal)) = &first
            && let Some(leader) = dial::leader_named_by(refusal)
        {
            debug!(%leader, "reached a standby");
            return Self::open_at(&leader, flags, metadata, settings).await;
        }
        first
    }

    async fn open_at(
        master: &Address,
        flags: &MasterFlags,
        metadata: &[(&'static str, &str)],
        settings: watch::Sender<Option<v1::NodeSettings>>,
    ) -> Result<Self, ReportError> {
        let token_stamp = stamp(flags);
        let token = read_token(flags).await?;
        let ca = (dial::read(&flags.ca_file).await).map_err(ReportError::NoCa)?;
        // After a redirect the certificate must still have the name of --master, whatever address
        // the standby gave.
        let name = (flags.tls_server_name.as_deref()).unwrap_or(flags.master.server_name());
        let mut client = ReportServiceClient::new(dial::dial(master, Some(name), &ca).await?);
        let (outgoing, queued) = mpsc::channel(2);
        let mut request = token.request(ReceiverStream::new(queued));
        for &(key, value) in metadata {
            if let Ok(value) = value.parse() {
                request.metadata_mut().insert(key, value);
            }
        }
        let incoming = with_deadline(client.connect(request)).await?.into_inner();
        let mut token_checks = interval(TOKEN_INTERVAL);
        token_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            master: master.clone(),
            client,
            token,
            token_checks,
            token_stamp,
            outgoing,
            incoming,
            sequence: 0,
            settings,
        })
    }

    /// Sends `report`, and whatever the master lacks of it.
    pub async fn deliver(&mut self, report: OutgoingReport) -> Result<Delivery, ReportError> {
        Ok(with_deadline(self.exchange(report)).await?)
    }

    /// Passes on fresh tokens until the stream ends. It may be dropped at any point.
    pub async fn idle(&mut self, flags: &MasterFlags) -> Result<Infallible, ReportError> {
        loop {
            tokio::select! {
                ack = next_ack(&mut self.incoming, &self.settings) => drop(ack?),
                _ = self.token_checks.tick() => self.forward_new_token(flags).await,
            }
        }
    }

    async fn forward_new_token(&mut self, flags: &MasterFlags) {
        let stamp = stamp(flags);
        // A file that cannot be read just now is no reason to give up a stream that works.
        if stamp != self.token_stamp
            && let Ok(token) = read_token(flags).await
        {
            if token != self.token {
                self.send(Kind::Token(token.text().into())).await;
            }
            (self.token, self.token_stamp) = (token, stamp);
        }
    }

    async fn exchange(&mut self, mut report: OutgoingReport) -> Result<Delivery, Status> {
        for _ in 0..=MAX_UPLOADS {
            self.sequence += 1;
            self.send(Kind::Report(v1::Report {
                sequence: self.sequence,
                ..report.message.clone()
            }))
            .await;
            let missing = match self.ack().await? {
                Some(ack::Result::Accepted(_)) => return Ok(Delivery::Accepted),
                Some(ack::Result::Missing(missing)) => missing.digests,
                Some(ack::Result::Refused(reason)) => {
                    return Ok(Delivery::Refused(text::escape(&reason)));
                }
                None => {
                    return Err(Status::unimplemented(
                        "the master gave an answer that this worker does not know",
                    ));
                }
            };
            match self
                .client
                .upload(self.token.request(report.upload(&missing)))
                .await
            {
                Ok(_) => {}
                Err(status) if status.code() == Code::InvalidArgument => {
                    return Ok(Delivery::Refused(text::escape(status.message())));
                }
                Err(status) => return Err(status),
            }
        }
        Err(Status::aborted(
            "the master keeps asking for feature sets that were already uploaded",
        ))
    }

    async fn ack(&mut self) -> Result<Option<ack::Result>, Status> {
        loop {
            let ack = next_ack(&mut self.incoming, &self.settings).await?;
            if ack.sequence == self.sequence {
                return Ok(ack.result);
            }
        }
    }

    pub async fn send(&self, kind: Kind) {
        // This fails only when the stream has ended, and the next read tells why.
        let _ = self
            .outgoing
            .send(v1::WorkerMessage { kind: Some(kind) })
            .await;
    }
}

/// Waits for the next acknowledgement, and forwards any settings that arrive before it.
async fn next_ack(
    incoming: &mut Streaming<v1::MasterMessage>,
    settings: &watch::Sender<Option<v1::NodeSettings>>,
) -> Result<v1::Ack, Status> {
    while let Some(message) = incoming.message().await? {
        match message.kind {
            Some(master_message::Kind::Ack(ack)) => return Ok(ack),
            Some(
                master_message::Kind::NodeSettings(received)
                | master_message::Kind::PartialNodeSettings(received),
            ) => {
                settings.send_replace(Some(received));
            }
            // From a newer master.
            None => {}
        }
    }
    Err(Status::unavailable("the master closed the stream"))
}

/// Differs once a file is written or replaced.
type FileStamp = (u64, u64, i64, i64);

/// A projected token is in memory, so this does not block. Reading it would wake a second thread.
fn stamp(flags: &MasterFlags) -> Option<FileStamp> {
    let file = flags.token_file.metadata().ok()?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

async fn read_token(flags: &MasterFlags) -> Result<Token, DialError> {
    Token::new(&dial::read(&flags.token_file).await?)
}

async fn with_deadline<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let result = timeout(DEADLINE, call).await;
    result.unwrap_or_else(|_| {
        Err(Status::deadline_exceeded(format!(
            "no answer in {DEADLINE:?}"
        )))
    })
}
