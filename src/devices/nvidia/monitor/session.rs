//! The messages received from one helper process. Pure: time is an argument.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::devices::nvidia::nvml::protocol::{
    DriverInfo, GpuEvent, GpuLink, GpuSample, HelperMessage, MAX_GPUS, ProbeFailure,
};

/// A GPU that has answered no probe for this long has missed two.
pub const PROBE_MAX_AGE: Duration = Duration::from_secs(7);
/// The first round of probes is over when no further GPU has answered for this long. Without
/// persistence mode, the first call about a GPU starts it, which takes seconds.
const FIRST_ROUND_TIMEOUT: Duration = Duration::from_secs(8);
/// A helper through which no GPU has answered for this long is given up.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(12);

pub struct LastProbe {
    pub at: Instant,
    pub result: Result<Box<GpuSample>, ProbeFailure>,
    /// From the last probe at this index that worked.
    pub uuid: Option<String>,
}

pub struct HelperSession {
    pub driver: Option<DriverInfo>,
    /// The latest for each index.
    pub probes: BTreeMap<u32, LastProbe>,
    pub links: Option<Vec<GpuLink>>,
    /// The first round is over, so this is the whole picture and not a part.
    pub settled: bool,
    failure: Option<String>,
    started: Instant,
    /// When the first round last advanced.
    progress: Instant,
    last_answer: Option<Instant>,
}

/// Why a helper cannot be used. In its message, "it" is NVML.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum HelperFailure {
    #[error("{0}")]
    Failed(String),
    /// It works, and says that every GPU is out of order.
    #[error("{0}")]
    GpusLost(String),
    #[error("it finds no GPU")]
    NoGpu,
    #[error("a call into it hangs")]
    Hung,
}

impl HelperSession {
    pub fn new(now: Instant) -> Self {
        Self {
            driver: None,
            probes: BTreeMap::new(),
            links: None,
            settled: false,
            failure: None,
            started: now,
            progress: now,
            last_answer: None,
        }
    }

    pub fn receive(&mut self, message: HelperMessage, now: Instant) -> Option<GpuEvent> {
        match message {
            HelperMessage::Event(event) => return Some(event),
            // The first failure is the cause of any later ones.
            HelperMessage::Failed(reason) => self.failure = self.failure.take().or(Some(reason)),
            HelperMessage::Opened(driver) => self.driver = Some(driver),
            HelperMessage::Links(links) => self.links = Some(links),
            HelperMessage::Probe { index, result } if index < MAX_GPUS => {
                let before = self.probes.remove(&index);
                if before.is_none() {
                    self.progress = now;
                }
                let uuid = result.as_ref().ok().map(|sample| sample.gpu.uuid.clone());
                if uuid.is_some() {
                    self.last_answer = Some(now);
                }
                let uuid = uuid.or(before.and_then(|probe| probe.uuid));
                self.probes.insert(
                    index,
                    LastProbe {
                        at: now,
                        result,
                        uuid,
                    },
                );
            }
            HelperMessage::Probe { .. } | HelperMessage::Hello { .. } => {}
        }
        None
    }

    pub fn settle(&mut self, now: Instant) {
        let complete = self.links.is_some() && self.probes.len() == self.counted();
        self.settled |=
            complete || (!self.probes.is_empty() && now - self.progress >= FIRST_ROUND_TIMEOUT);
    }

    pub fn counted(&self) -> usize {
        self.driver
            .as_ref()
            .map_or(0, |driver| driver.gpu_count as usize)
    }

    /// The GPUs that answer, each with the time at which it last did.
    pub fn samples(&self, now: Instant) -> impl Iterator<Item = (&GpuSample, Instant)> {
        let fresh = self
            .probes
            .values()
            .filter(move |probe| now - probe.at < PROBE_MAX_AGE);
        fresh.filter_map(|probe| Some((probe.result.as_deref().ok()?, probe.at)))
    }

    /// How many of the GPUs that NVML counts do not answer.
    pub fn missing(&self, now: Instant) -> usize {
        self.counted().saturating_sub(self.samples(now).count())
    }

    /// Whether a GPU has yet to give its first answer, good or bad, and still has time for it.
    pub fn awaits_gpu(&self, now: Instant, time_limit: Duration) -> bool {
        self.probes.len() < self.counted() && now - self.progress < time_limit
    }

    /// Whether a probe has failed for a reason that no GPU is to blame for.
    pub fn has_lost_driver(&self) -> bool {
        (self.probes.values()).any(|probe| probe.result.as_ref().is_err_and(|it| it.is_driver_away))
    }

    /// Why the helper should be replaced, if it should. `time_limit` is for its first answer:
    /// without persistence mode, opening NVML starts every GPU, which is slow.
    pub fn why_replace(&self, now: Instant, time_limit: Duration) -> Option<HelperFailure> {
        if let Some(reason) = &self.failure {
            return Some(HelperFailure::Failed(reason.clone()));
        }
        let mut failures = self
            .probes
            .values()
            .filter_map(|probe| probe.result.as_ref().err());
        let over = match self.last_answer {
            Some(at) => now - at >= ANSWER_TIMEOUT,
            None if self.settled && self.probes.len() == self.counted() => true,
            None => now - self.started >= time_limit,
        };
        over.then(|| match failures.next() {
            Some(failure) if failure.certain => HelperFailure::GpusLost(failure.reason.clone()),
            Some(failure) => HelperFailure::Failed(failure.reason.clone()),
            None if self.settled && self.counted() == 0 => HelperFailure::NoGpu,
            None => HelperFailure::Hung,
        })
    }

    pub fn warnings(&self, now: Instant) -> Vec<String> {
        let mut warnings = Vec::new();
        for index in (0..MAX_GPUS).take(self.counted()) {
            let probe = self
                .probes
                .get(&index)
                .filter(|probe| now - probe.at < PROBE_MAX_AGE);
            let problems = match probe.map(|probe| &probe.result) {
                Some(Ok(sample)) => &sample.warnings,
                Some(Err(failure)) => std::slice::from_ref(&failure.reason),
                None => &["a call into NVML hangs".to_owned()],
            };
            warnings.extend(
                problems
                    .iter()
                    .map(|problem| format!("GPU {index}: {problem}")),
            );
        }
        warnings
    }
}
