//! Limits unauthenticated connections in such a way that a flood of them cannot lock others out.
//!
//! A connection occupies a slot whenever no authenticated call is running on it, and is closed once
//! it has done so for [`PRE_AUTH_TIMEOUT`]. When all slots are in use, a new connection is still
//! accepted, since it may be a worker's. The limiter evicts the oldest connection of the address
//! that has the most instead.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

/// How long a connection may stay open with no authenticated call running on it.
const PRE_AUTH_TIMEOUT: Duration = Duration::from_secs(20);
/// How many unauthenticated connections may make anonymous calls, which are those that need no
/// token. The calls of one connection can hold about a megabyte.
const MAX_ANONYMOUS: usize = 32;
const MAX_ANONYMOUS_PER_ADDRESS: usize = 4;

/// Tracks the unauthenticated connections of one listener.
pub struct PreAuthLimiter {
    capacity: usize,
    slots: Mutex<SlotTable>,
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
    /// Creates a limiter that allows `capacity` unauthenticated connections.
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            slots: Mutex::default(),
            anonymous: Mutex::default(),
        })
    }

    /// Registers a new connection from `address`. The future completes when the connection is
    /// evicted or times out, and the caller must then close it.
    pub fn register(
        self: &Arc<Self>,
        address: IpAddr,
    ) -> (Connection, impl Future<Output = ()> + use<>) {
        let (authenticated_calls, mut changes) = watch::channel(0);
        let (limiter, mut slot) = (self.clone(), self.acquire_slot(address));
        let evicted = async move {
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = changes.changed() => drop(slot),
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
        (connection, evicted)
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
    use tokio::{task::JoinHandle, time::sleep};

    use super::*;

    fn register(limiter: &Arc<PreAuthLimiter>, host: u8) -> (Connection, JoinHandle<()>) {
        let (connection, evicted) = limiter.register([127, 0, 0, host].into());
        (connection, tokio::spawn(evicted))
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_evicts_only_its_own_connections() {
        let limiter = PreAuthLimiter::new(4);
        let (_worker, evicted) = register(&limiter, 1);
        let flood: Vec<_> = (0..100).map(|_| register(&limiter, 2)).collect();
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
        let mut connections: Vec<_> = hosts.map(|host| register(&limiter, host).0).collect();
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
        let flood: Vec<_> = (0..MAX_ANONYMOUS)
            .map(|_| register(&limiter, 1).0)
            .collect();
        let allowed = flood.iter().filter(|it| it.allows_anonymous_call()).count();
        assert_eq!(allowed, MAX_ANONYMOUS_PER_ADDRESS);
        assert!(register(&limiter, 2).0.allows_anonymous_call());
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_stays_open_only_while_an_authenticated_call_runs() {
        let limiter = PreAuthLimiter::new(1);
        let (connection, evicted) = register(&limiter, 1);
        let call = connection.begin_authenticated_call();
        sleep(10 * PRE_AUTH_TIMEOUT).await;
        let (_other, other_evicted) = register(&limiter, 1);
        sleep(2 * PRE_AUTH_TIMEOUT).await;
        assert!(other_evicted.is_finished() && !evicted.is_finished());
        drop(call);
        sleep(2 * PRE_AUTH_TIMEOUT).await;
        assert!(evicted.is_finished());
        assert_eq!(limiter.slots.lock().in_use, 0);
    }
}
