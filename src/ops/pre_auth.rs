//! Bounds the connections of strangers without letting them crowd anyone out.
//!
//! A connection is in the lobby whenever no authenticated call is running on it. It may stay there
//! for [`PATIENCE`]. A full lobby never refuses a newcomer, who may be a worker: it turns out the
//! oldest connection of the address that has the most.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

const PATIENCE: Duration = Duration::from_secs(20);
/// Strangers who may be served. The calls of each can hold about a megabyte.
const MAX_SERVED: usize = 32;
const MAX_SERVED_PER_ADDRESS: usize = 4;

pub struct PreAuthLimiter {
    capacity: usize,
    seats: Mutex<Seats>,
    /// The address of each stranger who is served.
    tables: Mutex<Vec<IpAddr>>,
}

#[derive(Default)]
struct Seats {
    /// Dropping the sender turns the guest out. No address has an empty map.
    by_address: HashMap<IpAddr, BTreeMap<u64, oneshot::Sender<()>>>,
    taken: usize,
    issued: u64,
}

impl Seats {
    fn vacate(&mut self, address: IpAddr, number: u64) {
        let Some(seats) = self.by_address.get_mut(&address) else {
            return;
        };
        self.taken -= usize::from(seats.remove(&number).is_some());
        if seats.is_empty() {
            self.by_address.remove(&address);
        }
    }

    fn oldest_of_the_greediest(&self) -> Option<(IpAddr, u64)> {
        self.by_address
            .iter()
            .filter_map(|(&address, seats)| {
                Some((seats.len(), *seats.first_key_value()?.0, address))
            })
            .max_by_key(|&(count, number, _)| (count, std::cmp::Reverse(number)))
            .map(|(_, number, address)| (address, number))
    }
}

struct Seat {
    lobby: Arc<PreAuthLimiter>,
    address: IpAddr,
    number: u64,
    lost: oneshot::Receiver<()>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lobby.seats.lock().vacate(self.address, self.number);
    }
}

struct Table {
    lobby: Arc<PreAuthLimiter>,
    address: IpAddr,
}

impl Drop for Table {
    fn drop(&mut self) {
        let mut tables = self.lobby.tables.lock();
        if let Some(place) = tables.iter().position(|&it| it == self.address) {
            tables.swap_remove(place);
        }
    }
}

impl PreAuthLimiter {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            capacity,
            seats: Mutex::default(),
            tables: Mutex::default(),
        })
    }

    /// Seats a new connection. It must be closed when the future ends.
    pub fn enter(
        self: &Arc<Self>,
        address: IpAddr,
    ) -> (Connection, impl Future<Output = ()> + use<>) {
        let (passes, mut changes) = watch::channel(0);
        let (lobby, mut seat) = (self.clone(), self.seat(address));
        let turned_out = async move {
            loop {
                tokio::select! {
                    biased;
                    Ok(()) = changes.changed() => drop(seat),
                    _ = &mut seat.lost => return,
                    () = tokio::time::sleep(PATIENCE) => return,
                }
                let _ = changes.wait_for(|&passes| passes == 0).await;
                seat = lobby.seat(address);
            }
        };
        let connection = Connection {
            passes,
            lobby: self.clone(),
            address,
            table: Arc::default(),
        };
        (connection, turned_out)
    }

    fn table(self: &Arc<Self>, address: IpAddr) -> Option<Table> {
        let mut tables = self.tables.lock();
        let own = tables.iter().filter(|&&it| it == address).count();
        (tables.len() < MAX_SERVED && own < MAX_SERVED_PER_ADDRESS).then(|| {
            tables.push(address);
            Table {
                lobby: self.clone(),
                address,
            }
        })
    }

    fn seat(self: &Arc<Self>, address: IpAddr) -> Seat {
        let mut seats = self.seats.lock();
        if seats.taken >= self.capacity
            && let Some((address, number)) = seats.oldest_of_the_greediest()
        {
            seats.vacate(address, number);
        }
        seats.issued += 1;
        seats.taken += 1;
        let (number, (keep, lost)) = (seats.issued, oneshot::channel());
        seats
            .by_address
            .entry(address)
            .or_default()
            .insert(number, keep);
        Seat {
            lobby: self.clone(),
            address,
            number,
            lost,
        }
    }
}

/// One connection.
#[derive(Clone)]
pub struct Connection {
    passes: watch::Sender<usize>,
    lobby: Arc<PreAuthLimiter>,
    address: IpAddr,
    table: Arc<Mutex<Option<Table>>>,
}

impl Connection {
    /// Takes the connection out of the lobby until the pass is dropped.
    pub fn admit(&self) -> Pass {
        self.passes.send_modify(|passes| *passes += 1);
        self.table.lock().take();
        Pass(self.passes.clone())
    }

    /// Whether it may make a call that needs no token. A stranger keeps its turn until it leaves, since
    /// an answer that is not read outlives its call.
    pub fn may_be_served(&self) -> bool {
        let mut table = self.table.lock();
        if table.is_none() && *self.passes.borrow() == 0 {
            *table = self.lobby.table(self.address);
            return table.is_some();
        }
        true
    }
}

/// See [`Connection::admit`].
pub struct Pass(watch::Sender<usize>);

impl Drop for Pass {
    fn drop(&mut self) {
        self.0.send_modify(|passes| *passes -= 1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::{task::JoinHandle, time::sleep};

    use super::*;

    fn enter(lobby: &Arc<PreAuthLimiter>, host: u8) -> (Connection, JoinHandle<()>) {
        let (connection, turned_out) = lobby.enter([127, 0, 0, host].into());
        (connection, tokio::spawn(turned_out))
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_turns_out_only_its_own_connections() {
        let lobby = PreAuthLimiter::new(4);
        let (_worker, turned_out) = enter(&lobby, 1);
        let flood: Vec<_> = (0..100).map(|_| enter(&lobby, 2)).collect();
        sleep(Duration::from_secs(1)).await;
        assert!(!turned_out.is_finished());
        assert_eq!(
            flood.iter().filter(|(_, task)| !task.is_finished()).count(),
            3
        );
    }

    #[tokio::test]
    async fn only_so_many_strangers_are_served_and_one_who_is_admitted_makes_room() {
        let lobby = PreAuthLimiter::new(100);
        let hosts = (0..).take(MAX_SERVED + 2);
        let mut guests: Vec<_> = hosts.map(|host| enter(&lobby, host).0).collect();
        let served = |guests: &[Connection]| guests.iter().filter(|it| it.may_be_served()).count();
        assert_eq!([served(&guests), served(&guests)], [MAX_SERVED; 2]);
        let _pass = guests[0].admit();
        assert_eq!(served(&guests), MAX_SERVED + 1);
        guests.remove(1);
        assert_eq!(served(&guests), guests.len());
    }

    #[tokio::test]
    async fn one_address_cannot_keep_others_from_being_served() {
        let lobby = PreAuthLimiter::new(100);
        let flood: Vec<_> = (0..MAX_SERVED).map(|_| enter(&lobby, 1).0).collect();
        let served = flood.iter().filter(|it| it.may_be_served()).count();
        assert_eq!(served, MAX_SERVED_PER_ADDRESS);
        assert!(enter(&lobby, 2).0.may_be_served());
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_stays_only_while_it_has_a_pass() {
        let lobby = PreAuthLimiter::new(1);
        let (connection, turned_out) = enter(&lobby, 1);
        let pass = connection.admit();
        sleep(10 * PATIENCE).await;
        let (_stranger, stranger_turned_out) = enter(&lobby, 1);
        sleep(2 * PATIENCE).await;
        assert!(stranger_turned_out.is_finished() && !turned_out.is_finished());
        drop(pass);
        sleep(2 * PATIENCE).await;
        assert!(turned_out.is_finished());
        assert_eq!(lobby.seats.lock().taken, 0);
    }
}
