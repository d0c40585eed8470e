//! Limits unauthenticated connections in such a way that a flood of them cannot lock others out.
//!
//! A connection occupies a slot whenever no authenticated call is running on it, and is closed once
//! it has done so for [`PRE_AUTH_TIMEOUT`]. When all slots are in use, a new connection is still
//! accepted, since it may be a worker's. It takes the place of the oldest connection of the address that
//! has the most.
//!
//! When a whole fleet connects, the oldest connection is the one nearest to done. So unless some address
//! has clearly more slots than its own, a new connection first waits for a free one. If none comes
//! although others keep logging in, the master is only busy, and the new connection is closed.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, oneshot, watch},
    time::{Instant, timeout},
};

/// How long a connection may stay open with no authenticated call running on it.
const PRE_AUTH_TIMEOUT: Duration = Duration::from_secs(20);
/// How many unauthenticated connections may make anonymous calls, which are those that need no
/// token. The calls of one connection can hold about a megabyte.
const MAX_ANONYMOUS: usize = 32;
const MAX_ANONYMOUS_PER_ADDRESS: usize = 4;
/// How many connections may wait for a slot. Each takes a socket, whose receive buffer its peer can fill.
const MAX_WAITING: usize = 2048;
/// Others count as logging in for this long after one has.
const RECENT_LOGIN: Duration = Duration::from_secs(1);

/// Tracks the unauthenticated connections of one listener.
pub struct PreAuthLimiter {
    capacity: usize,
    /// How long a new connection waits for a free slot, if it does.
    max_wait: Option<Duration>,
    slots: Mutex<SlotTable>,
    slot_freed: Notify,
    waiting: Semaphore,
    /// Held by the connection that has waited longest. tokio's mutex keeps the others in order.
    first_waiter: tokio::sync::Mutex<()>,
    /// The peer address of each connection that holds an [`AnonymousPermit`].
    anonymous: Mutex<Vec<IpAddr>>,
}

/// The slots that are in use.
#[derive(Default)]
struct SlotTable {
    /// The slots of each address by ID, and so oldest first. Dropping a sender evicts its
    /// connection. No address has an empty map.
    by_address: HashMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
    in_use: usize,
    last_id: u64,
    last_login: Option<Instant>,
}

impl SlotTable {
    fn release(&mut self, address: IpAddr, id: u64) {
        let Some(slots) = self.by_address.get_mut(&address) else {
            return;
        };
        self.in_use -= usize::from(slots.remove(&id).is_some());
        if slots.is_empty() {
            self.by_address.remove(&address);
        }
    }

    /// Whether some address has at least two slots more than `address`.
    fn is_unfair_to(&self, address: IpAddr) -> bool {
        let own = self.by_address.get(&address).map_or(0, BTreeMap::len);
        self.by_address.values().any(|slots| slots.len() > own + 1)
    }

    /// Returns the oldest slot of the address that has the most.
    fn eviction_candidate(&self) -> Option<(IpAddr, u64)> {
        self.by_address
            .iter()
            .filter_map(|(&address, slots)| {
                Some((slots.len(), *slots.first_key_value()?.0, address))
            })
            .max_by_key(|&(count, id, _)| (count, std::cmp::Reverse(id)))
            .map(|(_, id, address)| (address, id))
    }
}

/// One connection's entry in the [`SlotTable`]. Dropping it frees the slot.
struct Slot {
    limiter: Arc<PreAuthLimiter>,
    address: IpAddr,
    id: u64,
    /// Completes when the slot has been taken away to make room for a newer connection.
    revoked: oneshot::Receiver<()>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.limiter.slots.lock().release(self.address, self.id);
        self.limiter.slot_freed.notify_one();
    }
}

/// Allows an unauthenticated connection to make anonymous calls, until it is dropped.
struct AnonymousPermit {
    limiter: Arc<PreAuthLimiter>,
    address: IpAddr,
}

impl Drop for AnonymousPermit {
    fn drop(&mut self) {
        let mut anonymous = self.limiter.anonymous.lock();
        if let Some(index) = anonymous.iter().position(|&it| it == self.address) {
            anonymous.swap_remove(index);
        }
    }
}

impl PreAuthLimiter {
    /// Creates a limiter that allows `capacity` unauthenticated connections. New ones never wait.
    pub fn new(capacity: usize) -> Arc<Self> {
        Self::with_wait(capacity, None)
    }

    /// As [`Self::new`], but a new connection waits up to `max_wait` for a free slot.
    pub fn with_wait(capacity: usize, max_wait: Option<Duration>) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            max_wait,
            slots: Mutex::default(),
            slot_freed: Notify::new(),
            waiting: Semaphore::new(MAX_WAITING),
            first_waiter: tokio::sync::Mutex::default(),
            anonymous: Mutex::default(),
        })
    }

    /// Registers a new connection from `address`, unless the master is too busy. The caller must close it
    /// when the returned future completes, which is when it is evicted or times out.
    pub async fn register(
        self: &Arc<Self>,
        address: IpAddr,
    ) -> Option<(Connection, impl Future<Output = ()> + use<>)> {
        let (limiter, mut slot) = (self.clone(), self.wait_for_slot(address).await?);
        let (authenticated_calls, mut changes) = watch::channel(0);
        let evicted = async move {
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = changes.changed() => {
                        limiter.slots.lock().last_login = Some(Instant::now());
                        drop(slot);
                    }
                    _ = &mut slot.revoked => return,
                    () = tokio::time::sleep(PRE_AUTH_TIMEOUT) => return,
                }
                let _ = changes.wait_for(|&calls| calls == 0).await;
                slot = limiter.acquire_slot(address);
            }
        };
        let connection = Connection {
            authenticated_calls,
            limiter: self.clone(),
            address,
            permit: Arc::default(),
        };
        Some((connection, evicted))
    }

    async fn wait_for_slot(self: &Arc<Self>, address: IpAddr) -> Option<Slot> {
        let max_wait = (self.max_wait).filter(|_| !self.slots.lock().is_unfair_to(address));
        let Some(max_wait) = max_wait else {
            return Some(self.acquire_slot(address));
        };
        let free_slot = async {
            let _waiting = self.waiting.try_acquire().ok()?;
            let _first = self.first_waiter.lock().await;
            while self.slots.lock().in_use >= self.capacity {
                self.slot_freed.notified().await;
            }
            Some(self.acquire_slot(address))
        };
        timeout(max_wait, free_slot)
            .await
            .ok()
            .flatten()
            .or_else(|| {
                let last_login = self.slots.lock().last_login;
                let is_busy = last_login.is_some_and(|it| it.elapsed() < RECENT_LOGIN);
                (!is_busy).then(|| self.acquire_slot(address))
            })
    }

    fn try_anonymous_permit(self: &Arc<Self>, address: IpAddr) -> Option<AnonymousPermit> {
        let mut anonymous = self.anonymous.lock();
        let of_address = anonymous.iter().filter(|&&it| it == address).count();
        (anonymous.len() < MAX_ANONYMOUS && of_address < MAX_ANONYMOUS_PER_ADDRESS).then(|| {
            anonymous.push(address);
            AnonymousPermit {
                limiter: self.clone(),
                address,
            }
        })
    }

    /// Takes a slot, and evicts another connection if none is free.
    fn acquire_slot(self: &Arc<Self>, address: IpAddr) -> Slot {
        let mut slots = self.slots.lock();
        if slots.in_use >= self.capacity
            && let Some((address, id)) = slots.eviction_candidate()
        {
            slots.release(address, id);
        }
        slots.last_id += 1;
        slots.in_use += 1;
        let (id, (sender, revoked)) = (slots.last_id, oneshot::channel());
        slots
            .by_address
            .entry(address)
            .or_default()
            .insert(id, sender);
        Slot {
            limiter: self.clone(),
            address,
            id,
            revoked,
        }
    }
}

/// The handle through which a connection's calls update its state in the limiter.
#[derive(Clone)]
pub struct Connection {
    authenticated_calls: watch::Sender<usize>,
    limiter: Arc<PreAuthLimiter>,
    address: IpAddr,
    permit: Arc<Mutex<Option<AnonymousPermit>>>,
}

impl Connection {
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Exempts the connection from eviction and from the timeout until the guard is dropped.
    pub fn begin_authenticated_call(&self) -> AuthenticatedCall {
        self.authenticated_calls.send_modify(|calls| *calls += 1);
        self.permit.lock().take();
        AuthenticatedCall(self.authenticated_calls.clone())
    }

    /// Returns whether the connection may make a call that needs no token. An unauthenticated
    /// connection needs a permit for that, and keeps it until it closes or authenticates, because a
    /// response that the peer does not read stays in memory after its call has ended.
    pub fn allows_anonymous_call(&self) -> bool {
        let mut permit = self.permit.lock();
        if permit.is_none() && *self.authenticated_calls.borrow() == 0 {
            *permit = self.limiter.try_anonymous_permit(self.address);
            return permit.is_some();
        }
        true
    }
}

/// The guard that [`Connection::begin_authenticated_call`] returns.
pub struct AuthenticatedCall(watch::Sender<usize>);

impl Drop for AuthenticatedCall {
    fn drop(&mut self) {
        self.0.send_modify(|calls| *calls -= 1);
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use futures::future::join_all;
    use tokio::{task::JoinHandle, time::sleep};

    use super::*;

    const MAX_WAIT: Duration = Duration::from_secs(3);

    async fn register(limiter: &Arc<PreAuthLimiter>, host: u8) -> (Connection, JoinHandle<()>) {
        let (connection, evicted) = limiter.register([127, 0, 0, host].into()).await.unwrap();
        (connection, tokio::spawn(evicted))
    }

    async fn register_all(
        limiter: &Arc<PreAuthLimiter>,
        hosts: impl Iterator<Item = u8>,
    ) -> Vec<(Connection, JoinHandle<()>)> {
        join_all(hosts.map(|host| register(limiter, host))).await
    }

    #[tokio::test(start_paused = true)]
    async fn of_a_fleet_that_connects_at_once_none_is_evicted_and_only_the_last_are_closed() {
        for hosts in [1, 30] {
            let limiter = PreAuthLimiter::with_wait(2, Some(MAX_WAIT));
            let log_in = async |index: u8| {
                let (connection, evicted) =
                    limiter.register([127, 0, 0, index % hosts].into()).await?;
                let evicted = tokio::spawn(evicted);
                sleep(MAX_WAIT * 2 / 19).await;
                Some((connection.begin_authenticated_call(), evicted))
            };
            let fleet = join_all((0..30).map(log_in)).await;
            assert!(
                fleet
                    .iter()
                    .flatten()
                    .all(|(_, evicted)| !evicted.is_finished())
            );
            assert_eq!(fleet.iter().position(Option::is_none), Some(20));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn connections_that_never_log_in_delay_only_their_own_address_and_not_for_long() {
        let limiter = PreAuthLimiter::with_wait(4, Some(MAX_WAIT));
        let (_stalled, started) = (register_all(&limiter, repeat_n(1, 4)).await, Instant::now());
        let _other = register(&limiter, 2).await;
        assert_eq!(started.elapsed(), Duration::ZERO);
        let delay = async |_| (register(&limiter, 1).await, started.elapsed());
        let delays = join_all((0..MAX_WAITING + 5).map(delay)).await;
        let count = |delay| delays.iter().filter(|it| it.1 == delay).count();
        assert_eq!([count(MAX_WAIT), count(Duration::ZERO)], [MAX_WAITING, 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_evicts_only_its_own_connections() {
        let limiter = PreAuthLimiter::new(4);
        let (_worker, evicted) = register(&limiter, 1).await;
        let flood = register_all(&limiter, repeat_n(2, 100)).await;
        sleep(Duration::from_secs(1)).await;
        assert!(!evicted.is_finished());
        assert_eq!(
            flood.iter().filter(|(_, task)| !task.is_finished()).count(),
            3
        );
    }

    #[tokio::test]
    async fn anonymous_callers_are_limited_and_authenticating_frees_a_permit() {
        let limiter = PreAuthLimiter::new(100);
        let hosts = (0..).take(MAX_ANONYMOUS + 2);
        let registered = register_all(&limiter, hosts).await.into_iter();
        let mut connections: Vec<_> = registered.map(|it| it.0).collect();
        let allowed = |connections: &[Connection]| {
            connections
                .iter()
                .filter(|it| it.allows_anonymous_call())
                .count()
        };
        assert_eq!(
            [allowed(&connections), allowed(&connections)],
            [MAX_ANONYMOUS; 2]
        );
        let _call = connections[0].begin_authenticated_call();
        assert_eq!(allowed(&connections), MAX_ANONYMOUS + 1);
        connections.remove(1);
        assert_eq!(allowed(&connections), connections.len());
    }

    #[tokio::test]
    async fn one_address_cannot_take_every_anonymous_permit() {
        let limiter = PreAuthLimiter::new(100);
        let flood = register_all(&limiter, repeat_n(1, MAX_ANONYMOUS)).await;
        let allowed = flood
            .iter()
            .filter(|it| it.0.allows_anonymous_call())
            .count();
        assert_eq!(allowed, MAX_ANONYMOUS_PER_ADDRESS);
        assert!(register(&limiter, 2).await.0.allows_anonymous_call());
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_stays_open_only_while_an_authenticated_call_runs() {
        let limiter = PreAuthLimiter::new(1);
        let (connection, evicted) = register(&limiter, 1).await;
        let call = connection.begin_authenticated_call();
        sleep(10 * PRE_AUTH_TIMEOUT).await;
        let (_other, other_evicted) = register(&limiter, 1).await;
        sleep(2 * PRE_AUTH_TIMEOUT).await;
        assert!(other_evicted.is_finished() && !evicted.is_finished());
        drop(call);
        sleep(2 * PRE_AUTH_TIMEOUT).await;
        assert!(evicted.is_finished());
        assert_eq!(limiter.slots.lock().in_use, 0);
    }
}
