//! One stream to the master.

use std::{convert::Infallible, os::unix::fs::MetadataExt, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{Interval, MissedTickBehavior, interval, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming, transport::Channel};
use tracing::debug;

use super::{MasterFlags, ReportError, outgoing::Outgoing};
use crate::{
    api::{
        dial::{self, Address, DialError, Token},
        v1::{
            self, ack, master_message, report_service_client::ReportServiceClient,
            worker_message::Kind,
        },
    },
    features::Report,
    text,
};

/// For opening the stream, and for each report. Longer than the master's own, so that its answer,
/// which says why, comes first.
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
    /// Of the token file, when it was last read.
    token_stamp: Option<Stamp>,
    outgoing: mpsc::Sender<v1::WorkerMessage>,
    incoming: Streaming<v1::MasterMessage>,
    sequence: u64,
    settings: watch::Sender<Option<v1::NodeSettings>>,
}

impl ReportStream {
    /// Opens a stream to the leader. Every try starts at the configured address and follows at most
    /// one redirect, so masters that name each other, or one that is gone, cannot trap it.
    pub async fn open(
        link: &MasterFlags,
        boot_id: Option<&str>,
        settings: watch::Sender<Option<v1::NodeSettings>>,
    ) -> Result<Self, ReportError> {
        let first = Self::open_at(&link.master, link, boot_id, settings.clone()).await;
        if let Err(ReportError::Status(refusal)) = &first
            && let Some(leader) = dial::leader_named_by(refusal)
        {
            debug!(%leader, "reached a standby");
            return Self::open_at(&leader, link, boot_id, settings).await;
        }
        first
    }

    async fn open_at(
        master: &Address,
        link: &MasterFlags,
        boot_id: Option<&str>,
        settings: watch::Sender<Option<v1::NodeSettings>>,
    ) -> Result<Self, ReportError> {
        let token_stamp = stamp(link);
        let token = read_token(link).await?;
        let ca = dial::read(&link.ca_file).await?;
        // The leader proves the same name as the standby, whatever address that gave.
        let name = (link.tls_server_name.as_deref()).unwrap_or(link.master.server_name());
        let mut client = ReportServiceClient::new(dial::dial(master, Some(name), &ca).await?);
        let (outgoing, queued) = mpsc::channel(2);
        let mut request = token.request(ReceiverStream::new(queued));
        if let Some(Ok(boot_id)) = boot_id.map(str::parse) {
            request.metadata_mut().insert(dial::BOOT_ID_HEADER, boot_id);
        }
        let incoming = in_time(client.connect(request)).await?.into_inner();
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
    pub async fn deliver(&mut self, node: &str, report: &Report) -> Result<Delivery, ReportError> {
        Ok(in_time(self.exchange(Outgoing::new(node, report))).await?)
    }

    /// Passes on fresh tokens until the stream ends. It may be dropped at any point.
    pub async fn idle(&mut self, link: &MasterFlags) -> Result<Infallible, ReportError> {
        loop {
            tokio::select! {
                ack = next_ack(&mut self.incoming, &self.settings) => drop(ack?),
                _ = self.token_checks.tick() => self.pass_on_token(link).await,
            }
        }
    }

    async fn pass_on_token(&mut self, link: &MasterFlags) {
        let stamp = stamp(link);
        // A file that cannot be read just now is no reason to give up a stream that works.
        if stamp != self.token_stamp
            && let Ok(token) = read_token(link).await
        {
            if token != self.token {
                self.send(Kind::Token(token.text().into())).await;
            }
            (self.token, self.token_stamp) = (token, stamp);
        }
    }

    async fn exchange(&mut self, mut report: Outgoing) -> Result<Delivery, Status> {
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
            "the master goes on missing sets that it was sent",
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

/// Passes on the settings that come before it.
async fn next_ack(
    incoming: &mut Streaming<v1::MasterMessage>,
    settings: &watch::Sender<Option<v1::NodeSettings>>,
) -> Result<v1::Ack, Status> {
    while let Some(message) = incoming.message().await? {
        match message.kind {
            Some(master_message::Kind::Ack(ack)) => return Ok(ack),
            Some(master_message::Kind::NodeSettings(received)) => {
                settings.send_replace(Some(received));
            }
            // From a newer master.
            None => {}
        }
    }
    Err(Status::unavailable("the master closed the stream"))
}

/// Differs once a file is written or replaced.
type Stamp = (u64, u64, i64, i64);

/// A projected token is in memory, so this does not block. Reading it would wake a second thread.
fn stamp(link: &MasterFlags) -> Option<Stamp> {
    let file = link.token_file.metadata().ok()?;
    Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

async fn read_token(link: &MasterFlags) -> Result<Token, DialError> {
    Token::new(&dial::read(&link.token_file).await?)
}

async fn in_time<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let result = timeout(DEADLINE, call).await;
    result.unwrap_or_else(|_| {
        Err(Status::deadline_exceeded(format!(
            "no answer in {DEADLINE:?}"
        )))
    })
}
