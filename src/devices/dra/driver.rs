//! Decides whether the driver is registered and what it publishes, and tells its provider what DRA
//! holds.
//!
//! On a node where DRA has never been on, it opens no socket, file or connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::OptionFuture;
use kube::Client;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    claims::PreparedClaims,
    file::{ClaimsFile, LockedClaims},
    metrics::DraMetrics,
    offer::{DraOffer, HardwareId, UUID_ATTRIBUTE},
    preparer::Preparer,
    runtime,
    server::DriverSocket,
    slice::{self, MAX_DEVICES},
    slice_writer::{SliceStatus, SliceWriter},
};
use crate::{
    api::{client::ClusterAccess, v1::DraState},
    devices::{
        holders::{Holder, ListedClaim, ListedDevice},
        provider::{ProviderContext, WorkerMode},
        sockets::SocketDir,
    },
    files::channel::send_if_changed,
    text::{self, showable},
};

/// The kubelet deletes a driver's slices 30 s after it has gone.
const WIPE_DELAY: Duration = Duration::from_secs(35);
/// How long the kubelet may take to register the driver before that is worth a warning.
const REGISTRATION_DELAY: Duration = Duration::from_secs(15);
/// For this long after another driver of the name has gone, it may only be restarting.
const RIVAL_RESTART: Duration = Duration::from_mins(1);
const RUNTIME_CHECK_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverMode {
    Off,
    On,
    /// It is off, but some GPUs still belong to it.
    Leaving,
}

pub struct Driver {
    name: &'static str,
    context: ProviderContext,
    registry: SocketDir,
    file: ClaimsFile,
    /// DRA is on, or has been on this node.
    is_in_use: bool,
    rival_seen_at: Option<Instant>,
    offers: watch::Sender<Option<Arc<DraOffer>>>,
    recheck: Arc<Notify>,
    client: Option<Result<Client, String>>,
    socket: Option<DriverSocket>,
    /// When `socket` was last opened or closed.
    socket_changed_at: Instant,
    slices: Option<SliceWriter>,
    runtime_check: Option<(Instant, Option<String>)>,
    metrics: DraMetrics,
}

/// What claims hold. No claim is prepared while this exists.
pub struct ClaimHolders {
    pub holders: Vec<Holder>,
    /// Why there may be more.
    pub doubt: Option<String>,
    /// The UUID behind each device name that is in use.
    pub bound_names: BTreeMap<String, String>,
    count: usize,
    _lock: Option<LockedClaims>,
}

impl Driver {
    pub fn new(
        name: &'static str,
        provider: &str,
        context: ProviderContext,
        metrics: DraMetrics,
    ) -> Self {
        let file = ClaimsFile::new(&context.state_dir, provider);
        Self {
            name,
            registry: SocketDir(context.kubelet_dir.join("plugins_registry")),
            is_in_use: context.worker_mode == WorkerMode::Serve && file.exists(),
            file,
            rival_seen_at: None,
            offers: watch::Sender::default(),
            recheck: Arc::default(),
            client: None,
            socket: None,
            socket_changed_at: Instant::now(),
            slices: None,
            runtime_check: None,
            context,
            metrics,
        }
    }

    /// Waits until there is a reason to look at the host and to call [`Self::update`]. Cancel-safe.
    pub async fn changed(&mut self) {
        let registration =
            OptionFuture::from(self.socket.as_mut().map(|it| it.registration.changed()));
        let slices = OptionFuture::from(self.slices.as_mut().map(|it| it.status.changed()));
        tokio::select! {
            () = self.recheck.notified() => {}
            Some(Ok(())) = registration => {}
            Some(Ok(())) = slices => {}
        }
    }

    /// Brings the record up to date with the claims that the kubelet has `listed`, if it has. Those
    /// of another driver of this name hold their GPUs too.
    pub async fn holders(
        &mut self,
        is_on: bool,
        listed: Option<&[ListedClaim]>,
        identify: impl Fn(&ListedDevice) -> Option<HardwareId>,
    ) -> ClaimHolders {
        self.is_in_use |= is_on && self.context.worker_mode == WorkerMode::Serve;
        let locked = OptionFuture::from(self.is_in_use.then(|| self.file.lock()))
            .await
            .transpose();
        let (mut locked, mut doubt) =
            locked.map_or_else(|cause| (None, Some(cause)), |it| (it, None));
        let mut unsaved = PreparedClaims::default();
        let claims = locked.as_mut().map_or(&mut unsaved, |it| &mut it.claims);
        if let Some(listed) = listed {
            claims.reconcile(listed.iter().filter(|it| it.driver == self.name), identify);
        }
        if self.is_in_use && !claims.is_complete() {
            doubt.get_or_insert_with(|| "the kubelet has not listed its claims".into());
        }
        let (holders, bound_names, count) = (
            claims.holders(self.name),
            claims.bound_names(),
            claims.count(),
        );
        if let Some(locked) = locked.as_mut().filter(|it| it.claims.is_complete()) {
            doubt = locked.save().await.err();
        }
        ClaimHolders {
            holders,
            doubt,
            bound_names,
            count,
            _lock: locked,
        }
    }

    /// The UUIDs of the devices that the scheduler may still allocate. `None` if that is unknown.
    pub fn published(&self) -> Option<BTreeSet<String>> {
        let status = self.slice_status();
        if status.error.is_some() || status.devices.is_none() {
            let is_wiped = self.socket.is_none() && self.socket_changed_at.elapsed() > WIPE_DELAY;
            return is_wiped.then(BTreeSet::new);
        }
        let devices = status.devices.into_iter().flatten();
        let uuids = devices.filter_map(|it| it.attributes?.remove(UUID_ATTRIBUTE)?.string);
        Some(uuids.collect())
    }

    /// Makes `offer` the one that claims are prepared from. With `None`, the slices stay as they are.
    /// Returns what the master should know while DRA is on, and warnings.
    pub async fn update(
        &mut self,
        mode: DriverMode,
        offer: Option<DraOffer>,
        claims: ClaimHolders,
    ) -> (Option<DraState>, Vec<String>) {
        let mut offered = offer.as_ref().map(DraOffer::offered);
        self.offers.send_replace(offer.map(Arc::new));
        let claim_count = claims.count;
        let mut problems = Vec::from_iter(claims.doubt.clone().filter(|_| offered.is_some()));
        drop(claims);

        if let Some(devices) = offered.as_mut().filter(|it| it.len() > MAX_DEVICES) {
            problems.push(format!(
                "only {MAX_DEVICES} of the {} devices fit in a slice",
                devices.len()
            ));
            devices.truncate(MAX_DEVICES);
        }
        problems.extend(self.follow_slices(mode != DriverMode::Off).err());
        // The pods of claims cannot end without a driver.
        let has_claims = self.is_in_use && claim_count > 0 && !self.has_rival();
        let is_needed =
            self.context.worker_mode == WorkerMode::Serve && (mode == DriverMode::On || has_claims);
        let registration = self.register(is_needed).await;
        if let Some(slices) = &self.slices {
            let may_write = match &registration {
                Ok(is_registered) => {
                    *is_registered || (mode == DriverMode::Leaving && !self.has_rival())
                }
                Err(_) => false,
            };
            send_if_changed(&slices.desired, offered.clone().filter(|_| may_write));
        }
        problems.extend(registration.err());

        let status = self.slice_status();
        let present = status.devices.as_deref().unwrap_or_default();
        problems.extend(status.error.clone());
        match mode {
            DriverMode::On => problems.extend(self.runtime_problem().await),
            DriverMode::Leaving => {}
            DriverMode::Off => problems.clear(),
        }
        self.metrics.error.set((!problems.is_empty()).into());
        self.metrics
            .devices
            .set(present.len().try_into().unwrap_or_default());
        self.metrics
            .claims
            .set(claim_count.try_into().unwrap_or_default());
        let is_compared =
            self.context.worker_mode == WorkerMode::Shadow && status.devices.is_some();
        let state = (mode == DriverMode::On).then(|| DraState {
            driver: self.name.into(),
            published: present.len().try_into().unwrap_or_default(),
            differences: offered
                .filter(|_| is_compared)
                .map(|it| slice::differences(present, &it))
                .unwrap_or_default(),
        });
        (
            state,
            problems.iter().map(|it| format!("DRA: {it}")).collect(),
        )
    }

    fn has_rival(&self) -> bool {
        self.rival_seen_at
            .is_some_and(|at| at.elapsed() < RIVAL_RESTART)
    }

    fn slice_status(&self) -> SliceStatus {
        self.slices
            .as_ref()
            .map(|it| it.status.borrow().clone())
            .unwrap_or_default()
    }

    fn client(&mut self) -> Result<Client, String> {
        let connect = || match ClusterAccess::load(None, None) {
            Ok(access) => Ok(access.client()),
            Err(error) => Err(format!(
                "the worker has no credential for the API server ({}); set nvidia.dra.enabled in the chart",
                text::causes(&*error)
            )),
        };
        self.client.get_or_insert_with(connect).clone()
    }

    fn follow_slices(&mut self, is_needed: bool) -> Result<(), String> {
        if !is_needed {
            self.slices = None;
        } else if self.slices.is_none() {
            let (node, settings) = (
                self.context.node_name.clone(),
                self.context.node_settings.clone(),
            );
            self.slices = Some(SliceWriter::start(
                self.client()?,
                self.name,
                node,
                settings,
            ));
        }
        Ok(())
    }

    /// Opens or closes the socket. Returns whether the kubelet has registered it.
    async fn register(&mut self, is_needed: bool) -> Result<bool, String> {
        let rival = OptionFuture::from((is_needed || self.slices.is_some()).then(|| self.rival()))
            .await
            .flatten();
        self.rival_seen_at = rival
            .as_ref()
            .map(|_| Instant::now())
            .or(self.rival_seen_at);
        let is_wanted = is_needed && rival.is_none();
        if self
            .socket
            .take_if(|it| !is_wanted || !it.file.is_in_place())
            .is_some()
        {
            self.socket_changed_at = Instant::now();
        }
        if let Some(socket) = rival.filter(|_| is_needed) {
            return Err(format!(
                "another driver {} is registered, with the socket {}, so nodemark's stays out; remove that driver from this node",
                self.name,
                showable(&socket, 200)
            ));
        }
        if is_wanted && self.socket.is_none() {
            self.listen().await?;
        }
        match self
            .socket
            .as_ref()
            .map(|it| it.registration.borrow().clone())
        {
            Some(Some(Ok(()))) => Ok(true),
            Some(Some(Err(cause))) => Err(format!(
                "the kubelet refuses the driver: {}",
                showable(&cause, 512)
            )),
            Some(None) if self.socket_changed_at.elapsed() > REGISTRATION_DELAY => {
                Err("the kubelet has not registered the driver; check --kubelet-dir".into())
            }
            _ => Ok(false),
        }
    }

    async fn listen(&mut self) -> Result<(), String> {
        self.registry.remove_dead_sockets().await;
        let preparer = Preparer {
            driver: self.name,
            node: self.context.node_name.clone(),
            host_root: self.context.host_root.clone(),
            client: self.client(),
            file: self.file.clone(),
            offers: self.offers.subscribe(),
            recheck: self.recheck.clone(),
        };
        let socket = DriverSocket::listen(
            &self.registry,
            preparer,
            self.metrics.prepare_failures.clone(),
        );
        let socket = socket.map_err(|cause| {
            format!(
                "cannot listen in {}: {cause}; check --kubelet-dir",
                self.registry.0.display()
            )
        })?;
        (self.socket, self.socket_changed_at, self.rival_seen_at) =
            (Some(socket), Instant::now(), None);
        Ok(())
    }

    /// The socket of a running driver of the same name. Kubernetes' library for drivers names it
    /// after the driver, and ours begin with `nodemark-`.
    async fn rival(&self) -> Option<String> {
        let start = format!("{}-", self.name);
        for name in self.registry.sockets().ok()?.into_keys() {
            if name.starts_with(&start) && self.registry.connect(&name).await.is_ok() {
                return Some(name);
            }
        }
        None
    }

    async fn runtime_problem(&mut self) -> Option<String> {
        if self
            .runtime_check
            .as_ref()
            .is_none_or(|(at, _)| at.elapsed() > RUNTIME_CHECK_INTERVAL)
        {
            self.runtime_check = Some((
                Instant::now(),
                runtime::why_cdi_is_off(&self.context.host_root).await,
            ));
        }
        self.runtime_check.clone()?.1
    }
}
